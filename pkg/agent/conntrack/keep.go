// Package conntrack looks after the kernel's connection tracking, by which the
// verdict tells replies from new connections.
package conntrack

import (
	"context"
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// The kernel tracks a namespace's connections only while some rule asks about
// them. One in a chain that no packet reaches is enough.
var (
	table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "picket"}
	chain = &nftables.Chain{Table: table, Name: "keep-conntrack"}
)

// Keeper keeps tracking on where no kube-proxy does.
type Keeper struct{ conn *nftables.Conn }

// NewKeeper returns a Keeper. Its methods are not safe for concurrent use.
func NewKeeper() (*Keeper, error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil, fmt.Errorf("the kernel has no nftables (CONFIG_NF_TABLES): %w", err)
	}
	return &Keeper{conn}, nil
}

// Close leaves tracking on.
func (k *Keeper) Close() error { return k.conn.CloseLasting() }

// Ensure turns tracking on, and reports whether it had to.
func (k *Keeper) Ensure() (bool, error) {
	if rules, err := k.conn.GetRules(table, chain); err == nil && len(rules) > 0 {
		return false, nil
	}
	k.conn.AddTable(table)
	k.conn.AddChain(chain)
	k.conn.FlushChain(chain)
	k.conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
	}})
	if err := k.conn.Flush(); err != nil {
		return false, fmt.Errorf("turning connection tracking on (CONFIG_NF_TABLES_INET, CONFIG_NFT_CT): %w", err)
	}
	return true, nil
}

// Remove undoes Ensure.
func (k *Keeper) Remove() error {
	// Adding first makes the deletion succeed whether or not the table is there.
	k.conn.AddTable(table)
	k.conn.DelTable(table)
	return k.conn.Flush()
}

// WatchTables calls back whenever an nftables table is deleted, as in a flush of
// the ruleset. It returns when the context ends or events were lost.
func WatchTables(ctx context.Context, deleted func()) error {
	monitor := nftables.NewMonitor(nftables.WithMonitorAction(nftables.MonitorActionDel), nftables.WithMonitorObject(nftables.MonitorObjectTables))
	events, err := new(nftables.Conn).AddMonitor(monitor)
	if err != nil {
		return err
	}
	defer monitor.Close()
	defer context.AfterFunc(ctx, func() { monitor.Close() })()
	for event := range events {
		err = errors.Join(err, event.Error)
		deleted()
	}
	return err
}

// Flowtables names the node's flowtables, whose flows skip netfilter's hooks.
func (k *Keeper) Flowtables() ([]string, error) {
	tables, err := k.conn.ListTables()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, t := range tables {
		flowtables, err := k.conn.ListFlowtables(t)
		if err != nil {
			return nil, err
		}
		for _, flowtable := range flowtables {
			names = append(names, t.Name+"/"+flowtable.Name)
		}
	}
	return names, nil
}
