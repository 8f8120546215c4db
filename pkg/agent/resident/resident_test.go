package resident

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"picket.dev/picket/pkg/cniconf"
	"picket.dev/picket/test/lab"
)

type idleAgent struct{}

func (idleAgent) Run(ctx context.Context) error  { <-ctx.Done(); return nil }
func (idleAgent) Ready() error                   { return nil }
func (idleAgent) WaitReady(context.Context) bool { return true }

func TestOnlyADeletedDaemonSetCleansTheNode(t *testing.T) {
	l := lab.New(t, lab.Options{NoCRDs: true})
	api, labels := l.Client.AppsV1().DaemonSets("default"), map[string]string{"a": "b"}
	create := func(t *testing.T, name string) {
		_, err := api.Create(t.Context(), &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "a", Image: "a"}}}},
		}}, metav1.CreateOptions{})
		lab.Must(t, err)
	}
	await := func(t *testing.T, s *Service, deleted bool) {
		lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
			if s.owner.deleted() != deleted {
				return errors.New("the watch has not seen the change")
			}
			return s.Ready()
		}))
	}
	for name, c := range map[string]struct {
		deletion                   metav1.DeletionPropagation
		absent, recreated, cleaned bool
	}{
		"restarted":  {},
		"misnamed":   {absent: true},
		"deleted":    {deletion: metav1.DeletePropagationBackground, cleaned: true},
		"foreground": {deletion: metav1.DeletePropagationForeground, cleaned: true},
		"replaced":   {deletion: metav1.DeletePropagationBackground, recreated: true},
	} {
		t.Run(name, func(t *testing.T) {
			dirs, datapathRemoved := cniconf.Dirs{Conf: t.TempDir(), Bin: t.TempDir()}, false
			conflist := filepath.Join(dirs.Conf, "a.conflist")
			lab.Must(t, os.WriteFile(conflist, []byte(`{"cniVersion":"1.0.0","name":"a","plugins":[{"type":"ptp"}]}`), 0o600))
			s, err := New(l.Config, Options{Dirs: dirs, DaemonSet: "default/" + name}, idleAgent{}, func() error { datapathRemoved = true; return nil })
			lab.Must(t, err)
			s.plugin = conflist // Any file will do.
			ctx, sigterm := context.WithCancel(t.Context())
			stopped := make(chan error)
			go func() { stopped <- s.Run(ctx) }()

			if c.absent {
				if !cache.WaitForCacheSync(ctx.Done(), s.owner.informer.HasSynced) || s.Ready() == nil {
					t.Error("the agent is ready with no DaemonSet")
				}
			} else {
				create(t, name)
				await(t, s, false)
			}
			if c.deletion != "" {
				lab.Must(t, api.Delete(ctx, name, metav1.DeleteOptions{PropagationPolicy: &c.deletion}))
				await(t, s, true)
			}
			if c.recreated {
				create(t, name)
				await(t, s, false)
			}
			sigterm()
			lab.Must(t, <-stopped)

			data, err := os.ReadFile(conflist)
			lab.Must(t, err)
			installed, want := strings.Contains(string(data), cniconf.PluginName), !c.cleaned && !c.absent
			if installed != want || dirs.HasBinary() != want || datapathRemoved != c.cleaned {
				t.Errorf("entry %t, binary %t, datapath removed %t", installed, dirs.HasBinary(), datapathRemoved)
			}
		})
	}
}
