package controller

import (
	"context"
	"errors"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/apiclient"
	"picket.dev/picket/pkg/controller/feed"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/translate"
)

// claimGrace is how long claims outlast their PolicyNode. If somebody else
// deleted it, its agent has that long to write it again.
const claimGrace = time.Minute

// sources are the feeds of a resolver. The hub guards them.
type sources struct {
	hub      *feed.Hub
	resolver *resolve.Resolver
	feeds    []*feed.Feed
	// nodes joins the feeds once a policy selects nodes, since most clusters
	// have none that does, and nodes are large and change often.
	nodes       *feed.Feed
	followNodes func()

	policyNodes sets.Set[string]
	orphans     map[string]*time.Timer
}

func newSources(hub *feed.Hub, clients *apiclient.Clients, resolver *resolve.Resolver, reporter *reporter) *sources {
	s := &sources{hub: hub, resolver: resolver, policyNodes: sets.New[string](), orphans: map[string]*time.Timer{}}
	core := clients.Core
	clusterPolicies := feed.From(clients.Policy, apiclient.ClusterPolicies, "", "")
	clusterPolicies.Optional = true
	s.feeds = []*feed.Feed{
		feed.New(hub, feed.From(core, publish.PodsResource, "", ""), resolve.TrimPod,
			feed.ByKey(func(key types.NamespacedName, pod *resolve.PodFacts) { resolver.SetPod(key.Namespace, key.Name, pod) })),
		feed.New(hub, feed.From(core, "namespaces", "", ""), resolve.TrimNamespace,
			feed.ByKey(func(key types.NamespacedName, namespace *resolve.Namespace) {
				resolver.SetNamespace(key.Name, namespace)
			})),
		feed.New(hub, feed.From(clients.Networking, "networkpolicies", "", ""), translate.NetworkPolicy,
			feed.ByKey(func(key types.NamespacedName, policy *v1alpha1.Policy) {
				resolver.SetPolicy(resolve.PolicyKey{Kind: translate.KindNetworkPolicy, Namespace: key.Namespace, Name: key.Name}, policy)
			})),
		feed.New(hub, clusterPolicies, trimClusterPolicy,
			feed.ByKey(func(key types.NamespacedName, policy *policyv1beta1.ClusterNetworkPolicy) {
				resolver.SetClusterPolicy(key.Name, policy)
				reporter.setClusterPolicy(key.Name, policy)
				if resolver.NeedsNodes() {
					s.followNodes()
				}
			})),
		feed.New(hub, feed.From(clients.Picket, publish.ClaimsResource, "", ""),
			func(node *v1alpha1.PolicyNode) *v1alpha1.NodeStatus {
				return &v1alpha1.NodeStatus{Claims: node.Status.Claims}
			}, feed.ByKey(s.setPolicyNode)),
	}
	s.nodes = feed.New(hub, feed.From(core, "nodes", "", ""), resolve.TrimNode,
		feed.ByKey(func(key types.NamespacedName, node *resolve.Node) { resolver.SetNode(key.Name, node) }))
	return s
}

func trimClusterPolicy(policy *policyv1beta1.ClusterNetworkPolicy) *policyv1beta1.ClusterNetworkPolicy {
	trimmed := *policy
	trimmed.ManagedFields = nil
	trimmed.Annotations = map[string]string{translate.ModeAnnotation: policy.Annotations[translate.ModeAnnotation]}
	return &trimmed
}

func (s *sources) start(ctx context.Context) {
	s.hub.Lock()
	defer s.hub.Unlock()
	s.followNodes = func() {
		s.feeds, s.followNodes = append(s.feeds, s.nodes), func() {}
		go s.nodes.Run(ctx)
	}
	for _, f := range s.feeds {
		go f.Run(ctx)
	}
}

func (s *sources) setPolicyNode(key types.NamespacedName, status *v1alpha1.NodeStatus) {
	if timer := s.orphans[key.Name]; timer != nil {
		timer.Stop()
		delete(s.orphans, key.Name)
	}
	if status != nil {
		s.policyNodes.Insert(key.Name)
		s.resolver.SetClaims(key.Name, status.Claims)
		return
	}
	s.policyNodes.Delete(key.Name)
	var timer *time.Timer
	timer = time.AfterFunc(claimGrace, func() {
		s.hub.Change(func() {
			if s.orphans[key.Name] == timer {
				delete(s.orphans, key.Name)
				s.resolver.SetClaims(key.Name, nil)
			}
		})
	})
	s.orphans[key.Name] = timer
}

func (s *sources) agents() int { return s.policyNodes.Len() }

func (s *sources) synced() (err error) {
	for _, f := range s.feeds {
		err = errors.Join(err, f.Synced())
	}
	return err
}

// Positions implements publish.Sources.
func (s *sources) Positions() map[string]string {
	positions := make(map[string]string, len(s.feeds))
	for _, f := range s.feeds {
		if position := f.Position(); position != "" {
			positions[f.Resource] = position
		}
	}
	return positions
}

// Reached implements publish.Sources.
func (s *sources) Reached(marks map[string]uint64) bool {
	reached := true
	for _, f := range s.feeds {
		if mark := marks[f.Resource]; mark > 0 && !f.Reached(strconv.FormatUint(mark, 10)) {
			reached = false
		}
	}
	return reached
}

// Complete implements publish.Sources.
func (s *sources) Complete() bool { return !s.resolver.NeedsNodes() || s.nodes.Synced() == nil }
