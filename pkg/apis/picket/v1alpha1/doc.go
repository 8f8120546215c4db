// Package v1alpha1 holds the objects through which Picket's controller and
// agents talk. Both kinds are cluster-scoped, so that no tenant's Role can
// forge them.
//
// +k8s:deepcopy-gen=package
// +groupName=picket.dev
// +groupGoName=Picket
package v1alpha1
