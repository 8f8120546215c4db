package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcdtransport "go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// Access says how to reach etcd's API.
type Access struct {
	Endpoints                 []string
	CAFile, CertFile, KeyFile string
}

// Direct returns a cluster that is reached through etcd's API.
func Direct(access Access) (*Cluster, error) {
	if (access.CertFile == "") != (access.KeyFile == "") {
		return nil, errors.New("an etcd client certificate and its key must be given together")
	}
	config, err := etcdtransport.TLSInfo{TrustedCAFile: access.CAFile, CertFile: access.CertFile, KeyFile: access.KeyFile}.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("reading etcd's certificates: %w", err)
	}
	return &Cluster{direct{access.Endpoints, config}}, nil
}

type direct struct {
	endpoints []string
	tls       *tls.Config
}

// call makes one attempt at one endpoint. The client's own methods would wait
// out a refused connection or a bad certificate, and then report only a timeout.
func (d direct) call(ctx context.Context, endpoint string, rpc func(context.Context, *grpc.ClientConn) error) error {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, TLS: d.tls, Logger: zap.NewNop(), MaxUnaryRetries: 1})
	if err != nil {
		return fmt.Errorf("%s: %w", endpoint, err)
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := rpc(ctx, client.ActiveConnection()); err != nil {
		reason := status.Convert(err).Message()
		if inner, err := strconv.Unquote(strings.TrimPrefix(reason, "connection error: desc = ")); err == nil {
			reason = strings.TrimPrefix(inner, "transport: ")
		}
		return fmt.Errorf("%s: %s", endpoint, reason)
	}
	return nil
}

// list prefers an answer that a quorum stands behind. Where there is none, a
// member's own view still shows who is missing.
func (d direct) list(ctx context.Context) (members []*pb.Member, _ []string, _ error) {
	var errs []error
	for _, linearizable := range []bool{true, false} {
		errs = nil
		for _, endpoint := range d.endpoints {
			err := d.call(ctx, endpoint, func(ctx context.Context, conn *grpc.ClientConn) error {
				if linearizable {
					ctx = clientv3.WithRequireLeader(ctx)
				}
				list, err := pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{Linearizable: linearizable})
				members = list.GetMembers()
				return err
			})
			if err == nil {
				return members, d.endpoints, nil
			}
			errs = append(errs, err)
		}
	}
	return nil, nil, errors.Join(errs...)
}

func (d direct) statuses(ctx context.Context, endpoints []string) (map[string]*pb.StatusResponse, error) {
	answers := make([]*pb.StatusResponse, len(endpoints))
	var group sync.WaitGroup
	for i, endpoint := range endpoints {
		group.Go(func() {
			_ = d.call(ctx, endpoint, func(ctx context.Context, conn *grpc.ClientConn) (err error) {
				answers[i], err = pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
				return err // Silence is the finding.
			})
		})
	}
	group.Wait()
	statuses := map[string]*pb.StatusResponse{}
	for i, answer := range answers {
		if answer != nil {
			statuses[endpoints[i]] = answer
		}
	}
	return statuses, ctx.Err()
}

func (d direct) remove(ctx context.Context, endpoint string, id ID) error {
	return d.call(ctx, endpoint, func(ctx context.Context, conn *grpc.ClientConn) error {
		_, err := pb.NewClusterClient(conn).MemberRemove(ctx, &pb.MemberRemoveRequest{ID: uint64(id)})
		return err
	})
}
