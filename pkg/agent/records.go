package agent

import (
	"context"
	"time"

	"picket.dev/picket/pkg/agent/follow"
	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	picketclient "picket.dev/picket/pkg/generated/clientset/versioned/typed/picket/v1alpha1"
)

// Source delivers records to apply, one call at a time, until the context ends.
type Source func(ctx context.Context, apply func(Update))

// Update is a step of a Source.
type Update struct {
	// Change holds the records that take effect now, if any.
	Change stream.Change
	// Checkpoint is what the records add up to. It is nil until they first do.
	Checkpoint *v1alpha1.CheckpointRef
	// Following is false while the source holds everything back.
	Following bool
	// Triggered is when the controller saw the cause, or zero.
	Triggered time.Time
}

// policyRecords passes the controller's records through a gate.
func policyRecords(client picketclient.PicketV1alpha1Interface) Source {
	return func(ctx context.Context, apply func(Update)) {
		var gate stream.Gate
		update := func(change stream.Change) Update {
			return Update{Change: change, Checkpoint: gate.InForce(), Following: gate.Following()}
		}
		follow.Run(ctx, client.RESTClient(), "policyrecords", "", follow.Handler[v1alpha1.PolicyRecord]{
			Trim: stream.NewSlimmer().Slim,
			Put: func(record *v1alpha1.PolicyRecord) {
				next := update(gate.Put(record))
				if record.Spec.Triggered != nil {
					next.Triggered = record.Spec.Triggered.Time
				}
				apply(next)
			},
			Delete: func(record *v1alpha1.PolicyRecord) {
				gate.Delete(record.Name)
				apply(update(nil))
			},
			Replace: func(records []*v1alpha1.PolicyRecord) { apply(update(gate.Replace(records))) },
		})
	}
}

func (a *Agent) apply(update Update) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if update.Following {
		a.frozenSince = time.Time{}
	} else if a.frozenSince.IsZero() {
		a.frozenSince = time.Now()
	}
	if update.Change == nil {
		a.logger.V(5).Info("Holding a record for the next checkpoint", "following", update.Following)
		return
	}
	if err := a.compiler.Apply(update.Change); err != nil {
		a.logger.Error(err, "Some records are malformed")
	}
	a.checkpoint = update.Checkpoint
	if a.commit() == nil && a.links != nil && len(update.Change) > 0 && !update.Triggered.IsZero() {
		propagationSeconds.Observe(time.Since(update.Triggered).Seconds())
	}
	a.logger.V(4).Info("Applied records", "records", len(update.Change), "checkpoint", update.Checkpoint)
}
