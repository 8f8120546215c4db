package controller

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	networkingclient "k8s.io/client-go/kubernetes/typed/networking/v1"
	"k8s.io/client-go/rest"
	policyclient "sigs.k8s.io/network-policy-api/pkg/client/clientset/versioned/typed/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	picketclient "picket.dev/picket/pkg/generated/clientset/versioned/typed/picket/v1alpha1"
)

const (
	writeTimeout = 30 * time.Second
	// metadataOnly spares both ends the echo of a written record's content.
	metadataOnly = runtime.ContentTypeJSON + ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
)

type clients struct {
	core                       *corev1client.CoreV1Client
	networking, policy, picket rest.Interface
}

func newClients(config *rest.Config) (*clients, error) {
	builtIn := rest.CopyConfig(config)
	builtIn.ContentType = runtime.ContentTypeProtobuf
	core, coreErr := corev1client.NewForConfig(builtIn)
	networking, networkingErr := networkingclient.NewForConfig(builtIn)
	policy, policyErr := policyclient.NewForConfig(config)
	picket, picketErr := picketclient.NewForConfig(config)
	if err := errors.Join(coreErr, networkingErr, policyErr, picketErr); err != nil {
		return nil, err
	}
	return &clients{core, networking.RESTClient(), policy.RESTClient(), picket.RESTClient()}, nil
}

// perform sends a write, and returns the metadata of what was stored.
func (c *clients) perform(ctx context.Context, write *publish.Write) (metav1.ObjectMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	record := *write.Record
	if write.Verb == publish.Delete {
		options := &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &record.UID, ResourceVersion: &record.ResourceVersion}}
		return metav1.ObjectMeta{}, c.picket.Delete().Resource("policyrecords").Name(record.Name).Body(options).Do(ctx).Error()
	}

	record.SetGroupVersionKind(v1alpha1.SchemeGroupVersion.WithKind("PolicyRecord"))
	request := c.picket.Post()
	if write.Verb == publish.Update {
		request = c.picket.Put().Name(record.Name)
		// One empty entry clears the list, which every agent would be sent.
		record.ManagedFields = []metav1.ManagedFieldsEntry{{}}
	}
	body, err := json.Marshal(&record)
	if err != nil {
		return metav1.ObjectMeta{}, err
	}
	// An outdated CRD must refuse a field, not drop it and change the meaning.
	result := request.Resource("policyrecords").Param("fieldValidation", metav1.FieldValidationStrict).
		SetHeader("Content-Type", runtime.ContentTypeJSON).SetHeader("Accept", metadataOnly).Body(body).Do(ctx)
	if err := result.Error(); err != nil {
		return metav1.ObjectMeta{}, err
	}
	answer, _ := result.Raw()
	var stored metav1.PartialObjectMetadata
	err = json.Unmarshal(answer, &stored)
	return stored.ObjectMeta, err
}
