// Package digest defines the hashes that the controller and the agents must
// agree on. Stored records depend on them, so they never change.
package digest

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Sum is the digest of a set of records: the wrapping sum of each one's share,
// so that it can follow changes in any order.
type Sum uint64

// Of returns a record's share of the digest. A batch's share leaves out its
// generation, which is why pod churn needs no checkpoint.
func Of(record *v1alpha1.PolicyRecord) Sum {
	generation := record.Generation
	switch record.Spec.Type {
	case v1alpha1.RecordCheckpoint:
		return 0
	case v1alpha1.RecordEndpoints:
		generation = 0
	}
	hash := sha256.Sum256(binary.BigEndian.AppendUint64([]byte(record.UID), uint64(generation)))
	return Sum(binary.BigEndian.Uint64(hash[:]))
}

// String is the form that a checkpoint holds.
func (s Sum) String() string { return fmt.Sprintf("%016x", uint64(s)) }

// Pod returns a pod's published ID. It only has to differ between successive
// owners of one address.
func Pod(uid types.UID) v1alpha1.PodID { return v1alpha1.PodID(short(string(uid), 6)) }

// Set returns the ID of the peer set with the given normalised selection.
// Tenants choose selectors, so it is long enough that none can find a selector
// with another's ID.
func Set(normalised string) v1alpha1.SetID { return v1alpha1.SetID(short(normalised, 12)) }

func short(text string, bytes int) string {
	hash := sha256.Sum256([]byte(text))
	return base64.RawURLEncoding.EncodeToString(hash[:bytes])
}
