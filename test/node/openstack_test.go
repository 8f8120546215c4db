package node_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/listeners"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/loadbalancers"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/pools"
	"k8s.io/apimachinery/pkg/util/wait"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/lab/tools"
	"picket.dev/picket/test/node/etcdtest"
)

const (
	octaviaURL = "http://127.0.0.1:9876"
	cloudURL   = "http://127.0.0.1:5000"
	password   = "*s3cret: pass"
	authToken  = "gAAAAA-session-token"
	subnetID   = "11111111-1111-1111-1111-111111111111"
)

// Pages hold three items, so that lists have several.
const octaviaConfig = `[DEFAULT]
transport_url = fake://
[database]
connection = sqlite:////run/octavia.db
[api_settings]
auth_strategy = noauth
pagination_max_limit = 3
[controller_worker]
amphora_driver = amphora_noop_driver
compute_driver = compute_noop_driver
network_driver = network_noop_driver
image_driver = image_noop_driver
client_ca = %[1]s
[certificates]
cert_manager = local_cert_manager
ca_certificate = %[1]s
ca_private_key = %[2]s
[task_flow]
engine = serial
`

var octaviaProcess *lab.Process

// holdFile keeps Octavia's changes pending for as long as it exists. A 409 removes it.
func holdFile() string { return filepath.Join(running.Control.Dir, "octavia.hold") }

func startOctavia(t *testing.T) {
	t.Helper()
	if octaviaProcess != nil {
		return
	}
	pythonPath, err := tools.Octavia(t.Context(), t.Output())
	if errors.Is(err, tools.ErrNoOctavia) {
		t.Skip(err)
	}
	lab.Must(t, err)
	dir := running.Control.Dir
	certFile, keyFile := etcdtest.WriteCertificate(t, dir)
	config := filepath.Join(dir, "octavia.conf")
	lab.Must(t, os.WriteFile(config, fmt.Appendf(nil, octaviaConfig, certFile, keyFile), 0o644))
	// -B: root must not leave files in the user's cache.
	octaviaProcess, err = running.Control.Start("octavia", "env", "PYTHONPATH="+pythonPath, "HOLD="+holdFile(),
		"/usr/bin/python3", "-B", "testdata/serve_octavia.py", "--config-file="+config)
	lab.Must(t, err)
}

// cloud is Debian's Octavia, behind this test's stand-ins for Keystone and Neutron.
type cloud struct {
	t       *testing.T
	octavia *gophercloud.ServiceClient
	// floatingIPs maps an address to its port.
	floatingIPs sync.Map
	// beforeWrite, if set, is called before each write reaches Octavia. It may answer in its place.
	beforeWrite       atomic.Pointer[func(http.ResponseWriter) (answered bool)]
	writes, conflicts atomic.Int32
}

func newCloud(t *testing.T) *cloud {
	t.Helper()
	shared(t)
	startOctavia(t)
	lab.Must(t, lab.Eventually(t.Context(), func(ctx context.Context) error {
		if !octaviaProcess.Running() {
			t.Fatal("Octavia has ended")
		}
		_, err := running.Control.Get(ctx, octaviaURL)
		return err
	}))
	c := &cloud{t: t, octavia: &gophercloud.ServiceClient{
		ProviderClient: &gophercloud.ProviderClient{HTTPClient: *running.Control.HTTP()}, Endpoint: octaviaURL + "/v2/",
	}}
	target, _ := url.Parse(octaviaURL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = running.Control.HTTP().Transport
	proxy.ModifyResponse = func(response *http.Response) error {
		switch {
		case response.StatusCode == http.StatusConflict:
			c.conflicts.Add(1)
			return os.RemoveAll(holdFile())
		case response.Request.Method != http.MethodGet:
			c.writes.Add(1)
		}
		return nil
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /identity/v3/auth/tokens", c.login)
	mux.HandleFunc("GET /network/{$}", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusOK, `{"versions": [{"id": "v2.0", "status": "CURRENT"}]}`)
	})
	mux.HandleFunc("GET /network/v2.0/floatingips", func(w http.ResponseWriter, r *http.Request) {
		address, found := r.FormValue("floating_ip_address"), ""
		if port, ok := c.floatingIPs.Load(address); ok {
			found = fmt.Sprintf(`{"floating_ip_address": %q, "port_id": %q}`, address, port)
		}
		reply(w, http.StatusOK, `{"floatingips": [`+found+`]}`)
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Auth-Token") != authToken && r.URL.Path != "/" {
			reply(w, http.StatusUnauthorized, "{}")
		} else if hook := c.beforeWrite.Load(); r.Method == http.MethodGet || hook == nil || !(*hook)(w) {
			proxy.ServeHTTP(w, r)
		}
	})
	listener := listen(t, "127.0.0.1:5000")
	go func() { _ = http.Serve(listener, mux) }()
	return c
}

func reply(w http.ResponseWriter, status int, body string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	fmt.Fprint(w, body)
}

// login admits one user to any project of the domain "default". A project's ID is its name and "-id".
func (c *cloud) login(w http.ResponseWriter, r *http.Request) {
	type named struct {
		Name, Password string
		Domain         struct{ ID, Name string }
	}
	var request struct {
		Auth struct {
			Identity struct{ Password struct{ User named } }
			Scope    struct{ Project named }
		}
	}
	body, _ := io.ReadAll(r.Body)
	err := json.Unmarshal(body, &request)
	user, project := request.Auth.Identity.Password.User, request.Auth.Scope.Project
	if err != nil || user.Name != "ops" || user.Password != password || user.Domain.Name != "Staff" || project.Domain.ID != "default" {
		reply(w, http.StatusUnauthorized, string(body)) // The plugin must not pass this on.
		return
	}
	w.Header().Set("X-Subject-Token", authToken)
	reply(w, http.StatusCreated, fmt.Sprintf(`{"token": {"expires_at": "2100-01-01T00:00:00.000000Z", "project": {"id": "%[1]s-id", "name": %[1]q}, "catalog": [
		{"type": "load-balancer", "endpoints": [{"interface": "public", "region": "one", "url": "%[2]s"}]},
		{"type": "network", "endpoints": [{"interface": "public", "region": "one", "url": "%[2]s/network"}]}]}}`, project.Name, cloudURL))
}

// openrc is the environment that Horizon's file for a project sets.
func openrc(project string) []string {
	return []string{
		"OS_AUTH_URL=" + cloudURL + "/identity/v3", "OS_USERNAME=ops", "OS_PASSWORD=" + password, "OS_USER_DOMAIN_NAME=Staff",
		"OS_PROJECT_NAME=" + project, "OS_PROJECT_DOMAIN_ID=default", "OS_REGION_NAME=one", "OS_INTERFACE=public", "OS_IDENTITY_API_VERSION=3",
	}
}

func (c *cloud) onWrite(hook func(http.ResponseWriter) (answered bool)) { c.beforeWrite.Store(&hook) }

// create makes a load balancer, with any members behind port 6443. It does not wait for the last change.
func (c *cloud) create(project, name, vip string, members ...pools.BatchUpdateMemberOpts) *loadbalancers.LoadBalancer {
	c.t.Helper()
	ctx := c.t.Context()
	lb, err := loadbalancers.Create(ctx, c.octavia, loadbalancers.CreateOpts{
		ProjectID: project + "-id", Name: name, VipAddress: vip, VipSubnetID: subnetID, VipNetworkID: subnetID,
	}).Extract()
	lab.Must(c.t, err)
	if len(members) > 0 {
		c.awaitActive(lb.ID)
		listener, err := listeners.Create(ctx, c.octavia, listeners.CreateOpts{LoadbalancerID: lb.ID, Protocol: listeners.ProtocolTCP, ProtocolPort: 6443}).Extract()
		lab.Must(c.t, err)
		c.awaitActive(lb.ID)
		pool, err := pools.Create(ctx, c.octavia, pools.CreateOpts{ListenerID: listener.ID, Name: "api", Protocol: pools.ProtocolTCP, LBMethod: pools.LBMethodRoundRobin}).Extract()
		lab.Must(c.t, err)
		c.awaitActive(lb.ID)
		lab.Must(c.t, pools.BatchUpdateMembers(ctx, c.octavia, pool.ID, members).Err)
	}
	return lb
}

func (c *cloud) awaitActive(id string) (lb *loadbalancers.LoadBalancer) {
	c.t.Helper()
	// Slowly, because each look holds up the worker.
	lab.Must(c.t, wait.PollUntilContextTimeout(c.t.Context(), 200*time.Millisecond, lab.Timeout, false, func(ctx context.Context) (_ bool, err error) {
		lb, err = loadbalancers.Get(ctx, c.octavia, id).Extract()
		return err == nil && !strings.HasPrefix(lb.ProvisioningStatus, "PENDING"), err
	}))
	equal(c.t, "the load balancer's status", lb.ProvisioningStatus, "ACTIVE")
	return lb
}

// members returns the members behind each port of a load balancer, once it is at rest.
func (c *cloud) members(id string) map[int][]pools.Member {
	c.t.Helper()
	ctx := c.t.Context()
	byPort := map[int][]pools.Member{}
	for _, ref := range c.awaitActive(id).Listeners {
		listener, err := listeners.Get(ctx, c.octavia, ref.ID).Extract()
		lab.Must(c.t, err)
		pages, err := pools.ListMembers(c.octavia, listener.DefaultPoolID, nil).AllPages(ctx)
		lab.Must(c.t, err)
		byPort[listener.ProtocolPort], err = pools.ExtractMembers(pages)
		lab.Must(c.t, err)
	}
	return byPort
}

// expect ends the test unless the ports lead where they should, each written as "PORT: MEMBER MEMBER".
func (c *cloud) expect(id string, want ...string) map[int][]pools.Member {
	c.t.Helper()
	var got []string
	byPort := c.members(id)
	for port, members := range byPort {
		var addresses []string
		for _, m := range members {
			addresses = append(addresses, fmt.Sprintf("%s:%d", m.Address, m.ProtocolPort))
		}
		slices.Sort(addresses)
		got = append(got, fmt.Sprintf("%d: %s", port, strings.Join(addresses, " ")))
	}
	slices.Sort(got)
	slices.Sort(want)
	equal(c.t, "the load balancer", strings.Join(got, "; "), strings.Join(want, "; "))
	return byPort
}
