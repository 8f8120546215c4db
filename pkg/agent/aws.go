package agent

import (
	"context"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/agent/awsformat"
	"picket.dev/picket/pkg/agent/follow"
	"picket.dev/picket/pkg/agent/stream"
	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	awsclient "picket.dev/picket/pkg/generated/clientset/aws/typed/aws/v1alpha1"
)

// UseAWSFormat makes the agent enforce PolicyEndpoints. They have no checkpoint,
// so each takes effect as it comes.
func (o *Options) UseAWSFormat(config *rest.Config) error {
	client, err := awsclient.NewForConfig(config)
	if err != nil {
		return err
	}
	o.SubjectLabels = awsformat.SubjectLabels
	o.Source = func(ctx context.Context, apply func(Update)) {
		var reader awsformat.Reader
		deliver := func(change stream.Change, fault error, triggered time.Time) {
			if fault != nil {
				klog.FromContext(ctx).Error(fault, "Some entries allow nothing")
			}
			apply(Update{Change: change, Checkpoint: &v1alpha1.CheckpointRef{}, Following: true, Triggered: triggered})
		}
		follow.Run(ctx, client.RESTClient(), awsv1alpha1.Plural, "", follow.Handler[awsv1alpha1.PolicyEndpoint]{
			Put: func(object *awsv1alpha1.PolicyEndpoint) {
				triggered, _ := time.Parse(time.RFC3339Nano, object.Annotations[awsv1alpha1.TriggerAnnotation]) // it is optional
				change, fault := reader.Put(object)
				deliver(change, fault, triggered)
			},
			Delete: func(object *awsv1alpha1.PolicyEndpoint) { deliver(reader.Delete(object), nil, time.Time{}) },
			Replace: func(objects []*awsv1alpha1.PolicyEndpoint) {
				change, fault := reader.Replace(objects)
				deliver(change, fault, time.Time{})
			},
		})
	}
	return nil
}
