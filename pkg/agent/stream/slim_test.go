package stream_test

import (
	"reflect"
	"testing"

	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/test/workload"
)

func TestSlimmedRecordsShareTheirPartsAndSayTheSame(t *testing.T) {
	slimmer := stream.NewSlimmer()
	dns := map[*v1alpha1.RuleList]bool{}
	for _, shape := range workload.Shapes {
		cluster := workload.New(shape, workload.Size{Namespaces: 4, Apps: 3, Replicas: 2, Nodes: 2}, 1)
		objects := cluster.Objects()
		for _, policy := range cluster.GuardRails(3, 8) {
			objects = append(objects, policy)
		}
		for _, record := range publish.Snapshot(objects) {
			slim := record.DeepCopy()
			slimmer.Slim(slim)
			want := record.Spec
			want.Summary, want.Observed = "", nil
			if !reflect.DeepEqual(slim.Spec, want) || digest.Of(slim) != digest.Of(record) {
				t.Errorf("%s became %+v, want %+v", record.Name, slim.Spec, want)
			}
			if policy := slim.Spec.Policy; policy != nil && policy.Source.Name == "allow-dns" {
				dns[policy.Egress] = true
			}
		}
	}
	if len(dns) != 1 {
		t.Errorf("the DNS rule is held %d times", len(dns))
	}
}
