// Package awsformat reads AWS's PolicyEndpoints, and gives the compiler the
// policy records that say the same.
package awsformat

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/stream"
	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/awsentry"
	"picket.dev/picket/pkg/translate"
)

const nameLabel = "name"

// SubjectLabels returns the labels by which the reader's policies select a pod.
// The format names its targets, so these stand in for the pod's own.
func SubjectLabels(podName string) labels.Set { return labels.Set{nameLabel: labelValue(podName)} }

// labelValue is a hash, since a name can be too long for a label.
func labelValue(podName string) string {
	hash := sha256.Sum256([]byte(podName))
	return hex.EncodeToString(hash[:16])
}

// Reader joins chunks into policies. The zero value has none.
type Reader struct {
	// parents maps each object to the policy that it is a chunk of.
	parents map[types.NamespacedName]types.NamespacedName
	chunks  map[types.NamespacedName]map[string]*chunk
}

type chunk struct {
	source          v1alpha1.Source
	isolation       []networkingv1.PolicyType
	targets         []string
	ingress, egress side
}

// side is one direction of a chunk. It can have entries and yet no rules.
type side struct {
	hasEntries bool
	rules      []v1alpha1.Rule
}

// Put takes an object that was created or updated. The error names what it
// could not understand, which allows nothing; the rest is taken all the same.
func (r *Reader) Put(object *awsv1alpha1.PolicyEndpoint) (stream.Change, error) {
	touched := map[types.NamespacedName]bool{}
	err := r.put(object, touched)
	return r.join(touched), err
}

// Delete takes an object's deletion.
func (r *Reader) Delete(object *awsv1alpha1.PolicyEndpoint) stream.Change {
	touched := map[types.NamespacedName]bool{}
	r.drop(types.NamespacedName{Namespace: object.Namespace, Name: object.Name}, touched)
	return r.join(touched)
}

// Replace takes a list of all objects.
func (r *Reader) Replace(objects []*awsv1alpha1.PolicyEndpoint) (change stream.Change, err error) {
	touched := map[types.NamespacedName]bool{}
	for name := range r.parents {
		r.drop(name, touched)
	}
	for _, object := range objects {
		err = errors.Join(err, r.put(object, touched))
	}
	return r.join(touched), err
}

func (r *Reader) drop(name types.NamespacedName, touched map[types.NamespacedName]bool) {
	if parent, known := r.parents[name]; known {
		touched[parent] = true
		delete(r.parents, name)
		if delete(r.chunks[parent], name.Name); len(r.chunks[parent]) == 0 {
			delete(r.chunks, parent)
		}
	}
}

func (r *Reader) put(object *awsv1alpha1.PolicyEndpoint, touched map[types.NamespacedName]bool) error {
	// Only the object's own namespace counts, whatever its content claims.
	spec, name := &object.Spec, types.NamespacedName{Namespace: object.Namespace, Name: object.Name}
	parent := types.NamespacedName{Namespace: object.Namespace, Name: spec.PolicyRef.Name}
	c := &chunk{isolation: spec.PodIsolation, source: v1alpha1.Source{Kind: translate.KindNetworkPolicy, Namespace: parent.Namespace, Name: parent.Name}}
	if owner := metav1.GetControllerOfNoCopy(object); owner != nil {
		c.source.Kind, c.source.Name, c.source.UID = owner.Kind, owner.Name, owner.UID
	}
	for _, target := range spec.PodSelectorEndpoints {
		if target.Namespace == object.Namespace {
			c.targets = append(c.targets, labelValue(target.Name))
		}
	}
	err := cmp.Or(c.ingress.read(spec.Ingress), c.egress.read(spec.Egress))

	r.drop(name, touched)
	if r.parents == nil {
		r.parents, r.chunks = map[types.NamespacedName]types.NamespacedName{}, map[types.NamespacedName]map[string]*chunk{}
	}
	if r.chunks[parent] == nil {
		r.chunks[parent] = map[string]*chunk{}
	}
	r.parents[name], r.chunks[parent][name.Name], touched[parent] = parent, c, true
	if err != nil {
		return fmt.Errorf("PolicyEndpoint %s: %w", name, err)
	}
	return nil
}

// read makes one rule for each list of ports.
func (s *side) read(entries []awsv1alpha1.Entry) (fault error) {
	s.hasEntries = len(entries) > 0
	byPorts := map[string]int{}
	for _, entry := range entries {
		block, err := blockOf(&entry)
		if err != nil {
			fault = err
			continue
		}
		key := fmt.Sprint(entry.Ports)
		at, known := byPorts[key]
		if !known {
			rule := v1alpha1.Rule{Action: v1alpha1.ActionAccept}
			rule.Ports, rule.AllPorts, err = awsentry.Ports(entry.Ports)
			at, fault = len(s.rules), cmp.Or(err, fault)
			byPorts[key], s.rules = at, append(s.rules, rule)
		}
		s.rules[at].Blocks = append(s.rules[at].Blocks, block)
	}
	return fault
}

func blockOf(entry *awsv1alpha1.Entry) (block v1alpha1.Block, err error) {
	if entry.CIDR == "" && entry.DomainName != "" {
		return block, errors.New("domain names are not supported")
	}
	for i, text := range append([]string{entry.CIDR}, entry.Except...) {
		prefix, err := awsentry.Prefix(text)
		switch {
		case err != nil:
			return block, err
		case i == 0:
			block.CIDR = prefix.String()
		default:
			block.Except = append(block.Except, prefix.String())
		}
	}
	return block, nil
}

func (r *Reader) join(parents map[types.NamespacedName]bool) stream.Change {
	change := stream.Change{}
	for parent := range parents {
		change[parent.String()] = r.record(parent)
	}
	return change
}

// record returns nil for a policy that has no targets.
func (r *Reader) record(parent types.NamespacedName) *v1alpha1.PolicyRecord {
	var all chunk
	for _, name := range slices.Sorted(maps.Keys(r.chunks[parent])) {
		c := r.chunks[parent][name]
		all.source = cmp.Or(all.source, c.source)
		all.isolation, all.targets = append(all.isolation, c.isolation...), append(all.targets, c.targets...)
		all.ingress.add(c.ingress)
		all.egress.add(c.egress)
	}
	if len(all.targets) == 0 {
		return nil
	}
	// AWS's controller also writes the rules of a direction that the policy does
	// not govern. So entries close a direction only if nothing else says which.
	list := func(direction networkingv1.PolicyType, s side) *v1alpha1.RuleList {
		if slices.Contains(all.isolation, direction) || len(all.isolation) == 0 && s.hasEntries {
			return &v1alpha1.RuleList{Rules: s.rules}
		}
		return nil
	}
	named := metav1.LabelSelectorRequirement{Key: nameLabel, Operator: metav1.LabelSelectorOpIn, Values: all.targets}
	return &v1alpha1.PolicyRecord{Spec: v1alpha1.RecordSpec{Type: v1alpha1.RecordPolicy, Namespace: parent.Namespace, Policy: &v1alpha1.Policy{
		Source:  all.source,
		Tier:    v1alpha1.TierNamespace,
		Subject: v1alpha1.PodSelection{Namespace: parent.Namespace, PodSelector: &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{named}}},
		Ingress: list(networkingv1.PolicyTypeIngress, all.ingress),
		Egress:  list(networkingv1.PolicyTypeEgress, all.egress),
	}}}
}

func (s *side) add(other side) {
	s.hasEntries, s.rules = s.hasEntries || other.hasEntries, append(s.rules, other.rules...)
}
