// Package apiclient is how the controller talks to the API server, in either format.
package apiclient

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	networkingclient "k8s.io/client-go/kubernetes/typed/networking/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"
	policyclient "sigs.k8s.io/network-policy-api/pkg/client/clientset/versioned/typed/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	awsclient "picket.dev/picket/pkg/generated/clientset/aws/typed/aws/v1alpha1"
	picketclient "picket.dev/picket/pkg/generated/clientset/versioned/typed/picket/v1alpha1"
	"picket.dev/picket/pkg/translate"
)

const (
	// WriteTimeout bounds one write.
	WriteTimeout = 30 * time.Second
	// ClusterPolicies is the name of the ClusterNetworkPolicy resource.
	ClusterPolicies = "clusternetworkpolicies"
	// metadataOnly spares both ends the echo of a written object's content.
	metadataOnly = runtime.ContentTypeJSON + ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
)

// Clients has a client for each API group. The built-in ones speak protobuf.
type Clients struct {
	Core, Discovery, Networking, Policy, Picket, AWS rest.Interface
	Metadata                                         metadata.Interface

	events record.EventRecorder
}

// New returns clients that have made no request yet.
func New(config *rest.Config) (*Clients, error) {
	builtIn := rest.CopyConfig(config)
	builtIn.ContentType = runtime.ContentTypeProtobuf
	core, coreErr := corev1client.NewForConfig(builtIn)
	discovery, discoveryErr := discoveryclient.NewForConfig(builtIn)
	networking, networkingErr := networkingclient.NewForConfig(builtIn)
	policy, policyErr := policyclient.NewForConfig(config)
	picket, picketErr := picketclient.NewForConfig(config)
	aws, awsErr := awsclient.NewForConfig(config)
	metadata, metadataErr := metadata.NewForConfig(config)
	if err := errors.Join(metadataErr, coreErr, discoveryErr, networkingErr, policyErr, picketErr, awsErr); err != nil {
		return nil, err
	}
	broadcaster := record.NewBroadcaster()
	broadcaster.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: core.Events("")})
	return &Clients{
		Core: core.RESTClient(), Discovery: discovery.RESTClient(), Networking: networking.RESTClient(),
		Policy: policy.RESTClient(), Picket: picket.RESTClient(), AWS: aws.RESTClient(), Metadata: metadata,
		events: broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "picket-controller"}),
	}, nil
}

var apiVersions = map[string]string{
	translate.KindNetworkPolicy:        networkingv1.SchemeGroupVersion.String(),
	translate.KindClusterNetworkPolicy: policyv1beta1.GroupVersion.String(),
	translate.KindNamespace:            corev1.SchemeGroupVersion.String(),
}

// Warn logs that a policy falls short, and says so in an Event. It does not block.
func (c *Clients) Warn(source v1alpha1.Source, reason, message string) {
	klog.ErrorS(nil, "A policy is not enforced as written", "policy", source, "why", message)
	object := &corev1.ObjectReference{APIVersion: apiVersions[source.Kind], Kind: source.Kind, Namespace: source.Namespace, Name: source.Name, UID: source.UID}
	c.events.Event(object, corev1.EventTypeWarning, reason, message)
}

// Write creates, updates or deletes a custom object, on the condition of its
// resourceVersion, and returns the metadata of what was stored. The object must
// have its kind, and loses its managed fields.
func Write(ctx context.Context, client rest.Interface, resource string, verb publish.Verb, object metav1.Object) (metav1.ObjectMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, WriteTimeout)
	defer cancel()
	request := func(r *rest.Request) *rest.Request {
		return r.NamespaceIfScoped(object.GetNamespace(), object.GetNamespace() != "").Resource(resource)
	}
	if verb == publish.Delete {
		options := &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: new(object.GetResourceVersion())}}
		return metav1.ObjectMeta{}, request(client.Delete()).Name(object.GetName()).Body(options).Do(ctx).Error()
	}

	var save *rest.Request
	if verb == publish.Create {
		save = request(client.Post())
	} else {
		save = request(client.Put()).Name(object.GetName())
		// One empty entry clears the list, which every agent would be sent.
		object.SetManagedFields([]metav1.ManagedFieldsEntry{{}})
	}
	body, err := json.Marshal(object)
	if err != nil {
		return metav1.ObjectMeta{}, err
	}
	// An outdated CRD must refuse a field, not drop it and change the meaning.
	result := save.Param("fieldValidation", metav1.FieldValidationStrict).
		SetHeader("Content-Type", runtime.ContentTypeJSON).SetHeader("Accept", metadataOnly).Body(body).Do(ctx)
	if err := result.Error(); err != nil {
		return metav1.ObjectMeta{}, err
	}
	answer, _ := result.Raw()
	var stored metav1.PartialObjectMetadata
	err = json.Unmarshal(answer, &stored)
	return stored.ObjectMeta, err
}
