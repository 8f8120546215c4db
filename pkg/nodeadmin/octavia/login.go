package octavia

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/config"
	"github.com/gophercloud/gophercloud/v2/openstack/config/clouds"
	"github.com/gophercloud/gophercloud/v2/openstack/identity/v3/tokens"
)

// ErrNoCredentials means that nothing names an OpenStack cloud.
var ErrNoCredentials = errors.New("no OpenStack credentials: name a cloud of clouds.yaml with --os-cloud or OS_CLOUD, or source an openrc file")

// Cloud is a session in one OpenStack project.
type Cloud struct {
	provider  *gophercloud.ProviderClient
	endpoints gophercloud.EndpointOpts
	octavia   *gophercloud.ServiceClient
	project   *tokens.Project
}

// Login logs in to a cloud of clouds.yaml, or with no name to the one that the
// OS_* variables describe.
func Login(ctx context.Context, name string) (*Cloud, error) {
	source, err := credentials(cmp.Or(name, os.Getenv("OS_CLOUD")))
	if err != nil {
		return nil, err
	}
	auth, endpoints, tlsConfig, err := clouds.Parse(source...)
	if err != nil {
		return nil, fmt.Errorf("reading the OpenStack credentials: %w", withoutQuotedYAML(err))
	}
	auth.AllowReauth = auth.TokenID == ""
	c := &Cloud{endpoints: endpoints}
	c.provider, err = config.NewProviderClient(ctx, auth, config.WithTLSConfig(tlsConfig), config.WithHTTPClient(http.Client{Timeout: time.Minute}))
	if refusal, ok := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err); ok {
		// The body may repeat the request, password and all.
		err = fmt.Errorf("%d %s", refusal.Actual, http.StatusText(refusal.Actual))
	}
	if err != nil {
		return nil, fmt.Errorf("logging in to OpenStack at %s: %w", auth.IdentityEndpoint, err)
	}
	if token, ok := c.provider.GetAuthResult().(interface {
		ExtractProject() (*tokens.Project, error)
	}); ok {
		if c.project, err = token.ExtractProject(); err != nil {
			return nil, err
		}
	}
	if c.project == nil {
		return nil, errors.New("the OpenStack credentials name no project")
	}
	if c.octavia, err = openstack.NewLoadBalancerV2(c.provider, endpoints); err != nil {
		return nil, fmt.Errorf("looking for Octavia in the service catalog: %w", err)
	}
	return c, nil
}

func credentials(name string) ([]clouds.ParseOption, error) {
	if name != "" {
		// Horizon's clouds.yaml leaves the password to the environment.
		return []clouds.ParseOption{clouds.WithCloudName(name), clouds.WithPassword(os.Getenv("OS_PASSWORD"))}, nil
	}
	if os.Getenv("OS_AUTH_URL") == "" {
		return nil, ErrNoCredentials
	}
	// Each variable is a key of clouds.yaml. gophercloud's own reader of the
	// environment misses the domains and the CA that an openrc file sets.
	auth := map[string]string{"project_id": os.Getenv("OS_TENANT_ID"), "project_name": os.Getenv("OS_TENANT_NAME")}
	for _, variable := range os.Environ() {
		key, value, _ := strings.Cut(variable, "=")
		if key, ok := strings.CutPrefix(key, "OS_"); ok && value != "" {
			auth[strings.ToLower(key)] = value
		}
	}
	file, err := json.Marshal(map[string]any{"clouds": map[string]any{"openrc": map[string]any{"auth": auth}}})
	return []clouds.ParseOption{clouds.WithCloudName("openrc"), clouds.WithCloudsYAML(bytes.NewReader(file))}, err
}

var yamlLine = regexp.MustCompile(`line \d+`)

// withoutQuotedYAML keeps only the place of a syntax error, because the parser
// quotes the text that it trips over, and that is often an unquoted password.
func withoutQuotedYAML(err error) error {
	if !strings.Contains(err.Error(), "yaml: ") || strings.Contains(err.Error(), "secure.yaml: ") {
		return err
	}
	place := ""
	if line := yamlLine.FindString(err.Error()); line != "" {
		place = " at " + line
	}
	return fmt.Errorf("clouds.yaml or secure.yaml is malformed%s: check its indentation, and put passwords in quotes", place)
}

// describe reduces a refusal by an OpenStack service to its reason.
func describe(err error) error {
	refusal, ok := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err)
	var fault struct{ Faultstring string }
	if !ok || json.Unmarshal(refusal.Body, &fault) != nil || fault.Faultstring == "" {
		return err
	}
	return fmt.Errorf("%d %s: %s", refusal.Actual, http.StatusText(refusal.Actual), fault.Faultstring)
}
