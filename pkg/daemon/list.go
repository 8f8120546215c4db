package daemon

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// ConsistentList is a list-options tweak for every informer and reflector.
// client-go's first list asks for version "0", which any stale replica may
// answer, and a stale policy is a wrong verdict.
func ConsistentList(options *metav1.ListOptions) {
	if options.ResourceVersion == "0" {
		options.ResourceVersion = ""
	}
}
