// Package compiler turns records and the node's pods into the image that the
// BPF programs read. It has no client, clock or kernel.
//
// A change costs what it touches. A peer's arrival writes a few words in place.
// A change to the local rules builds a new generation beside the old one and
// switches with one word. Only a full image, or a change to both at once, is
// written out whole.
package compiler

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"reflect"

	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Memory is where the programs read their image.
type Memory interface {
	// Replace gets zeroed memory of a size, has it filled, and then switches
	// the programs to it. The memory stays valid until the next success.
	Replace(words int, fill func([]uint64)) error
}

// DefaultBudget allows a node's rules about two million port and address
// intervals, after sharing.
const DefaultBudget = 32 << 20

// Options tune a Compiler.
type Options struct {
	// Audit treats every policy as an audit policy.
	Audit bool
	// Budget bounds the time and memory that the local rules may take. Zero
	// means DefaultBudget.
	Budget int
}

// Compiler holds a node's view of the cluster. Changes take effect together, at
// Commit. It is not safe for concurrent use.
type Compiler struct {
	options Options
	peers
	output

	policies map[string]*policy
	// policiesIn groups them by their subjects' namespace, or "" for any.
	policiesIn   map[string]map[*policy]struct{}
	lastPolicyID uint64
	// shunning holds the enforced policies that an unpublished pod could evade.
	shunning   map[*policy]struct{}
	isolation  *policy
	hold       *policy
	holdRanges []netip.Prefix

	locals map[string]*local
	// localsAt holds the pods that have an address, as one of theirs or an alias.
	localsAt map[table.Key][]*local

	// What changed since the last commit, besides peers.
	changedLocals  map[*local]struct{}
	movedLocally   map[table.Key]struct{}
	removedDevices []int
	settled        bool
	// rematch holds namespaces whose pods may have other policies; "" is all.
	rematch map[string]bool
}

// New returns a Compiler that writes to a Memory.
func New(memory Memory, options Options) *Compiler {
	options.Budget = cmp.Or(options.Budget, DefaultBudget)
	c := &Compiler{
		options: options, peers: newPeers(), output: output{memory: memory},
		policies: map[string]*policy{}, policiesIn: map[string]map[*policy]struct{}{}, shunning: map[*policy]struct{}{},
		locals: map[string]*local{}, localsAt: map[table.Key][]*local{},
		changedLocals: map[*local]struct{}{}, movedLocally: map[table.Key]struct{}{}, rematch: map[string]bool{},
	}
	c.isolation = c.builtIn(stageIsolation, denyAll)
	return c
}

func (c *Compiler) nextPolicyID() uint64 {
	c.lastPolicyID++
	return c.lastPolicyID
}

// Apply takes records. Its error names those that are malformed; the rest, and
// the sound parts of those, are taken all the same.
func (c *Compiler) Apply(change stream.Change) error {
	var errs []error
	for name, record := range change {
		var spec v1alpha1.RecordSpec
		if record != nil {
			spec = record.Spec
		}
		c.forget(name, &spec)
		var err error
		switch spec.Type {
		case v1alpha1.RecordPolicy:
			err = c.setPolicy(name, spec.Policy)
		case v1alpha1.RecordNamespace:
			c.setLabels(name, spec.Namespace, spec.NamespaceLabels)
			c.rematch[spec.Namespace] = true
		case v1alpha1.RecordEndpoints:
			err = c.setBatch(name, spec.Namespace, spec.Endpoints)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("record %q: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

// forget drops what a name stood for, unless its next version updates that.
func (c *Compiler) forget(name string, next *v1alpha1.RecordSpec) {
	if p := c.policies[name]; p != nil && (next.Type != v1alpha1.RecordPolicy || !reflect.DeepEqual(p.spec, next.Policy)) {
		c.dropPolicy(name, p)
	}
	if n := c.namespaceRecords[name]; n != nil && (next.Type != v1alpha1.RecordNamespace || next.Namespace != n.name) {
		c.dropLabels(name)
		c.rematch[n.name] = true
	}
	if c.batches[name] != nil && next.Type != v1alpha1.RecordEndpoints {
		c.dropBatch(name)
	}
}

func (c *Compiler) setPolicy(name string, spec *v1alpha1.Policy) error {
	if spec == nil {
		return errors.New("no policy")
	}
	if c.policies[name] != nil {
		return nil
	}
	p := &policy{spec: spec, id: c.nextPolicyID(), stage: stages[spec.Tier]}
	if p.stage == stageHold {
		p.stage = stageNamespace
		p.fail(fmt.Errorf("unknown tier %q", spec.Tier))
	}
	namespace := spec.Subject.Namespace
	if c.policiesIn[namespace] == nil {
		c.policiesIn[namespace] = map[*policy]struct{}{}
	}
	c.policies[name], c.policiesIn[namespace][p], c.rematch[namespace] = p, struct{}{}, true
	if c.enforces(p) && p.shunsPods() {
		c.shunning[p] = struct{}{}
	}
	return p.fault
}

func (c *Compiler) dropPolicy(name string, p *policy) {
	namespace := p.spec.Subject.Namespace
	delete(c.policies, name)
	if delete(c.policiesIn[namespace], p); len(c.policiesIn[namespace]) == 0 {
		delete(c.policiesIn, namespace)
	}
	c.rematch[namespace] = true
	delete(c.shunning, p)
	if p.heavy {
		c.Pardon()
	}
}

// SetLocal adds or updates an interface of a local pod.
func (c *Compiler) SetLocal(key string, spec Local) {
	l := c.locals[key]
	if l == nil {
		l = &local{number: c.nextIdentity()}
		c.locals[key] = l
	} else if reflect.DeepEqual(l.Local, spec) {
		return
	}
	c.vacate(l)
	l.Local, l.subjectOf = spec, nil
	c.changedLocals[l] = struct{}{}
	for _, address := range l.keys() {
		c.localsAt[address], c.movedLocally[address] = append(c.localsAt[address], l), struct{}{}
	}
}

// DeleteLocal removes an interface, if it is there.
func (c *Compiler) DeleteLocal(key string) {
	if l := c.locals[key]; l != nil {
		c.vacate(l)
		delete(c.locals, key)
		delete(c.changedLocals, l)
	}
}
