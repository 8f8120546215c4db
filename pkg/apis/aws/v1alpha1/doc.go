// Package v1alpha1 holds PolicyEndpoint, the object through which the network
// policy controller and agent of the Amazon VPC CNI talk.
//
// +k8s:deepcopy-gen=package
// +groupName=networking.k8s.aws
// +groupGoName=AWS
package v1alpha1
