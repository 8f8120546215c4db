package node_test

import (
	"encoding/json"
	"regexp"
	"testing"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/node/etcdtest"
)

// startEtcd runs a member on each of the lab's nodes.
func startEtcd(t *testing.T, flags ...string) (*etcdtest.Cluster, []*lab.Host) {
	t.Helper()
	hosts := []*lab.Host{running.Nodes[0].Host, running.Nodes[1].Host, running.Nodes[2].Host}
	cluster := etcdtest.New(t, hosts...)
	for _, host := range hosts {
		cluster.Start(t, host, flags...)
	}
	cluster.Expect(t, hosts...)
	return cluster, hosts
}

// awaitVotes lets an election that a failure may have set off come to its end.
func awaitVotes(op operator, votes string) result {
	op.t.Helper()
	return op.runUntil(votes, "etcd", "members")
}

func TestEtcdKeepsItsQuorum(t *testing.T) {
	shared(t)
	cluster, hosts := startEtcd(t)
	// It has to work when the API server does not.
	op := operator{t: t, flags: cluster.PluginFlags(), env: []string{"KUBECONFIG=/dev/null"}}
	op.run("etcd", "members").wants(0, "leader", "3 of 3 voting members healthy, 2 needed: 1 may fail")
	op.run("etcd", "remove", "node-9").wants(2, `"node-9" is not among node-1, node-2, node-3`)
	op.run("etcd", "remove", "node-9", "--ignore-not-found").wants(0)
	op.run("etcd", "remove", "node-1", "--dry-run").wants(0, "leaves node-2, node-3", "nothing was changed")
	op.run("etcd", "remove", "node-1").wants(1, "no answer", "--yes")

	// A member fails while the operator reads the plan.
	hesitant := op
	hesitant.onPrompt = func() string {
		cluster.Processes[hosts[2]].Kill()
		awaitVotes(op, "2 of 3").wants(1, "does not answer", "one failure would stop etcd")
		return "y"
	}
	const refusal = "refusing to remove node-1: etcd would lose quorum (1 of 2 voting members healthy, 2 needed). Repair or remove node-3 first"
	hesitant.run("etcd", "remove", "node-1").wants(2, refusal)
	op.run("etcd", "remove", "node-1", "--yes").wants(2, refusal)

	cluster.Processes[hosts[1]].Kill()
	awaitVotes(op, "0 of 3").wants(1, "has no leader", "etcd has no quorum")
	op.run("etcd", "remove", "node-3", "--yes").wants(2, "etcd has no quorum")

	lab.Must(t, cluster.Processes[hosts[1]].Start())
	awaitVotes(op, "2 of 3").wants(1, "node-1", "node-2", "node-3")
	op.run("etcd", "remove", "node-3", "--yes").wants(0, "etcd member node-3 removed: 2 of 2")
	cluster.Expect(t, hosts[0], hosts[1])

	var list struct {
		Members []struct {
			ID     string
			Leader bool
		}
	}
	lab.Must(t, json.Unmarshal([]byte(op.run("etcd", "members", "-o", "json").wants(0).stdout), &list))
	leader, last := 0, 1
	if list.Members[1].Leader {
		leader, last = 1, 0
	}
	op.run("etcd", "remove", list.Members[leader].ID, "--yes").wants(0, "removed: 1 of 1")
	op.run("etcd", "remove", hosts[last].Name, "--yes").wants(2, "the last voting member")
	cluster.Expect(t, hosts[last])
}

func TestEtcdInOtherCommands(t *testing.T) {
	shared(t)
	cluster, hosts := startEtcd(t)
	op := operator{t: t, flags: cluster.PluginFlags()}
	publishClusterInfo(t, "https://[fd00::1]:6443")
	op.run("join-command", "--control-plane").wants(0, "kubeadm join '[fd00::1]:6443'", "--control-plane # etcd initial-cluster: "+cluster.InitialCluster())
	op.run("status", "--wait").wants(0, "member enforcing")

	// A join that went no further than its first step.
	added, err := cluster.Etcdctl(t.Context(), hosts[0], "member", "add", "node-4", "--learner", "--peer-urls=https://172.30.0.14:12380")
	lab.Must(t, err)
	id := regexp.MustCompile(`Member +(\w+)`).FindStringSubmatch(added)[1]
	op.run("etcd", "members").wants(1, id+" learner https://172.30.0.14:12380 has never started", "3 of 3")
	op.run("join-command", "--control-plane").wants(2, id+" was added and has not started")
	op.run("etcd", "remove", id, "--yes").wants(0)
	cluster.Expect(t, hosts...)

	stranger, strangerKey := etcdtest.WriteCertificate(t, t.TempDir())
	members := func(flags ...string) result {
		return operator{t: t, flags: flags}.run(append([]string{"etcd", "members"}, cluster.PluginFlags()...)...)
	}
	members("--etcd-cacert="+stranger).wants(2, "unknown authority")
	members("--etcd-cert="+stranger, "--etcd-key="+strangerKey).wants(2, "listing etcd's members").lacks("deadline")
	members("--etcd-key="+strangerKey).wants(2, "does not match").lacks("PRIVATE KEY")
	members("--etcd-cert=/absent").wants(2, "/absent")
}
