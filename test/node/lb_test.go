package node_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/loadbalancers"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/pools"
	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/lab"
)

func apiMember(address string) pools.BatchUpdateMemberOpts {
	return pools.BatchUpdateMemberOpts{Address: address, ProtocolPort: 6443}
}

func ingressService(httpNodePort int) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: ingress, namespace: default}, spec: {type: NodePort, ports: [
  {name: web, port: 80, nodePort: %d}, {name: https, port: 8443, nodePort: 30443}]}}`, httpNodePort)
}

func TestLoadBalancerSync(t *testing.T) {
	c := newCloud(t)
	c.create("bank", "bank", "10.0.1.100")
	c.create("bank", "same-vip", "10.0.2.100")
	tuned := apiMember("10.0.0.1")
	tuned.Weight, tuned.Backup, tuned.MonitorPort, tuned.SubnetID = new(7), new(true), new(10256), new(subnetID)
	lb := c.create("shop", "production", "10.0.0.100", tuned, apiMember("10.0.0.2"), apiMember("10.0.0.4"), apiMember("10.0.0.77"))
	c.floatingIPs.Store("203.0.113.5", lb.VipPortID)
	publishClusterInfo(t, "https://203.0.113.5:6443")
	for i := 1; i <= 4; i++ {
		addControlPlane(t, fmt.Sprint("cp-", i), fmt.Sprint("10.0.0.", i))
	}
	setReady(t, "cp-4", corev1.ConditionFalse)
	addNode(t, "worker-1", "10.0.0.21")
	addNode(t, "worker-2", "10.0.0.22")
	lab.Must(t, running.Apply(t.Context(), ingressService(30080)))

	op := operator{t: t, env: openrc("shop"), flags: []string{"--ingress-service=default/ingress"}}
	op.run("lb", "sync", "--api-address=10.0.1.100:6443").wants(2, "belongs to project bank-id, and you are logged in to shop")
	op.run("lb", "sync", "--api-address=10.0.3.100:6443").wants(2, "no load balancer of project shop holds the API address 10.0.3.100")
	op.run("lb", "sync", "--api-address=10.0.0.100:443").wants(2, "port 443 of the load balancer serves the API")
	op.run("lb", "sync", "--dry-run").wants(0, "add cp-3 (10.0.0.3:6443); remove 10.0.0.4:6443, 10.0.0.77:6443", "port 443: create listener")
	equal(t, "writes so far", c.writes.Load(), 0)

	// Another client's change gets in first, and stays pending until Octavia has answered 409.
	c.onWrite(func(http.ResponseWriter) bool {
		if c.conflicts.Load() == 0 && os.WriteFile(holdFile(), nil, 0o644) == nil {
			loadbalancers.Update(t.Context(), c.octavia, lb.ID, loadbalancers.UpdateOpts{Description: new("busy")})
		}
		return false
	})
	op.run("lb", "sync").wants(0, "Now in step").lacks(password, authToken)
	equal(t, "Octavia has answered 409", c.conflicts.Load() > 0, true)
	equal(t, "writes: a listener, a pool and a monitor twice, and three batches", c.writes.Load(), 9)
	const api = "6443: 10.0.0.1:6443 10.0.0.2:6443 10.0.0.3:6443"
	members := c.expect(lb.ID, api, "443: 10.0.0.21:30443 10.0.0.22:30443", "80: 10.0.0.21:30080 10.0.0.22:30080")
	for _, m := range members[6443] {
		if m.Address == tuned.Address {
			equal(t, "the settings of a member that stayed", fmt.Sprint(m.Weight, m.Backup, m.MonitorPort), "7 true 10256")
		}
	}

	clouds := filepath.Join(t.TempDir(), "clouds.yaml")
	writeClouds := func(password string) {
		lab.Must(t, os.WriteFile(clouds, fmt.Appendf(nil, "\ufeffclouds:\r\n  prod:\r\n    auth:\r\n      auth_url: %s/identity/v3\r\n      username: ops\r\n"+
			"      password: %s\r\n      user_domain_name: Staff\r\n      project_name: shop\r\n      project_domain_id: default\r\n", cloudURL, password), 0o600))
	}
	writeClouds(strconv.Quote(password))
	op.env = []string{"OS_CLIENT_CONFIG_FILE=" + clouds, "OS_CLOUD=prod"}
	op.run("lb", "sync").wants(0, "Nothing to change")
	equal(t, "writes after a second run", c.writes.Load(), 9)

	op.run("lb", "sync", "--os-cloud=test").wants(2, `"test" not found`)

	// With no control-plane node Ready, that pool is kept and the others still follow.
	lab.Must(t, running.Apply(t.Context(), ingressService(30081)))
	for _, name := range []string{"cp-1", "cp-2", "cp-3"} {
		setReady(t, name, corev1.ConditionUnknown)
	}
	op.run("lb", "sync").wants(2, "port 6443: left alone, because no Ready node")

	// Octavia's link to a second page drops the filter, and so shows this pool among the others.
	twin := c.create("shop", "staging", "10.0.2.100", apiMember("10.0.0.22"), apiMember("10.9.9.9"))
	connections := forward(t, "127.0.0.1:16443", "127.0.0.1:6443")
	remover := operator{t: t, env: op.env, flags: []string{"--yes", "--server=https://127.0.0.1:16443"}}
	remover.run("remove", "worker-2").wants(0, "worker-2 is removed")
	equal(t, "connections to the API, before and after the pools changed", connections.Load(), 2)
	remover.run("remove", "worker-1").wants(2, "the node is the last that serves pool picket-http")
	c.expect(lb.ID, api, "443: 10.0.0.21:30443", "80: 10.0.0.21:30081")
	op.run("lb", "sync", "--api-address=10.0.2.100:6443").wants(2, "is a node of this cluster", "--load-balancer="+twin.ID)
	c.expect(twin.ID, "6443: 10.0.0.22:6443 10.9.9.9:6443")

	for wrong, complaint := range map[string]string{"hunter2": "401 Unauthorized", "*hunter2": "put passwords in quotes", "[hunter2]": "at line 6"} {
		writeClouds(wrong)
		op.run("lb", "sync").wants(2, complaint).lacks("hunter2")
	}
	operator{t: t}.run("lb", "sync").wants(2, "no OpenStack credentials")
	checkLogsLack(t, password, authToken)
}
