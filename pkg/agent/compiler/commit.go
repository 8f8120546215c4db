package compiler

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

const (
	// minSpareWords lets a small cluster's image take many changes.
	minSpareWords = 32 << 10
	// recentGenerations is how many generations' rule IDs can be looked up.
	recentGenerations = 4
)

// output is the image and the tables in it.
type output struct {
	memory     Memory
	image      *table.Image
	root       table.Root
	rootAt     table.Offset
	generation *generation
	recent     [recentGenerations][]activeRule
}

// Result says what a commit did.
type Result struct {
	// Switched means that the rules of some local pod changed.
	Switched bool
	// Rebuilt means that the image was written out whole.
	Rebuilt bool
	// Withdrawn are addresses that lost their owner, and Published are those
	// that gained one.
	Withdrawn, Published []Ownership
	// Settle is set if local pods were published that other nodes must know of
	// before they send. They count as unpublished until it is called, which is
	// for when those nodes have had time. It takes effect at the next Commit.
	Settle func()
}

// Ownership is an address and the pod that it is, or was, published as.
type Ownership struct {
	Addr netip.Addr
	Pod  v1alpha1.PodID
}

// Commit puts all changes in force. On an error the previous state stays in
// force, and the next Commit tries again.
func (c *Compiler) Commit() (Result, error) {
	fresh := &news{}
	result := Result{Switched: c.refreshLocals(fresh)}
	result.Settle = c.settler(fresh)
	result.Withdrawn, result.Published = c.handovers()
	defer c.clearChanges()

	newRules := result.Switched || c.generation == nil
	for l := range c.changedLocals {
		newRules = newRules || c.lacksRulesOf(l)
	}
	// New rules and moved peers must take effect at the same instant, and only
	// a new image can do that.
	if c.image != nil && c.image.Live() && c.lastIdentity < math.MaxInt32 && (!newRules || len(c.moved) == 0) {
		if !newRules && len(c.moved)+len(c.movedLocally)+len(c.changedLocals)+len(c.removedDevices) == 0 {
			return result, nil
		}
		if c.update(newRules) {
			return result, nil
		}
	}
	result.Rebuilt = true
	return result, c.rebuild()
}

// lacksRulesOf reports whether a pod needs a new generation. Audits that were
// left out for lack of room would only be left out again.
func (c *Compiler) lacksRulesOf(l *local) bool {
	audit := c.generation.audit || slices.ContainsFunc(l.subjectOf, c.audits)
	return slices.ContainsFunc(l.profiles(audit), func(p *profile) bool { return !c.generation.has(p) })
}

func (c *Compiler) clearChanges() {
	// New maps, because one that held a whole cluster stays slow to go through.
	c.moved, c.movedLocally, c.rematch = map[table.Key]struct{}{}, map[table.Key]struct{}{}, map[string]bool{}
	c.born, c.removedDevices, c.formerOwners = nil, nil, map[table.Key]v1alpha1.PodID{}
	clear(c.changedLocals)
}

// refreshLocals brings the local pods up to date, and reports whether one that
// already had its rules now has others.
func (c *Compiler) refreshLocals(fresh *news) (switched bool) {
	for address := range c.moved {
		for _, l := range c.localsAt[address] {
			c.changedLocals[l] = struct{}{}
		}
	}
	if len(c.rematch)+len(c.changedLocals) == 0 && c.hold == nil && !c.settled {
		return false
	}
	var hold *policy
	for _, l := range c.locals {
		// As a peer it follows its pod's first interface.
		if l.secondary() && len(c.changedLocals) > 0 {
			c.changedLocals[l] = struct{}{}
		}
		rematch := l.subjectOf == nil || c.rematch[""] || c.rematch[l.Namespace]
		if _, changed := c.changedLocals[l]; !changed && !rematch && l.published {
			continue
		}
		if rematch {
			c.match(l)
			c.changedLocals[l] = struct{}{}
		}
		wasHeld := l.hold
		if l.hold = nil; c.locate(l, fresh) {
			if hold == nil {
				hold = c.holdPolicy()
			}
			l.hold = hold
		}
		if rematch || l.hold != wasHeld {
			switched = c.reprofile(l) && l.profiled || switched
			l.profiled = true
		}
	}
	c.hold, c.settled = hold, false
	return switched
}

// update changes the live image in an order that is right at every step. It
// reports false, with some steps not taken, if the image has to be rebuilt.
func (c *Compiler) update(newRules bool) bool {
	if newRules {
		if !c.addGeneration(withAudit, everyPolicy) || !c.image.Live() {
			return false
		}
		c.publish()
	} else {
		g := c.generation
		for _, id := range c.born {
			if id.claims > 0 && !c.setPod(id.number, g.asPeer(id.traits, g.wholeNamespacePeers(id.namespace))) {
				return false
			}
		}
		for l := range c.changedLocals {
			if !c.setPod(l.number, g.asLocal(l, c.traitsOf(l))) {
				return false
			}
		}
	}

	for _, device := range c.removedDevices {
		if !c.hasDevice(device) {
			c.root.Devices.Set(table.NumberKey(uint32(device)), 0)
		}
	}
	for l := range c.changedLocals {
		c.setDevice(l)
	}
	for _, addresses := range []map[table.Key]struct{}{c.moved, c.movedLocally} {
		for address := range addresses {
			c.setAddress(address)
		}
	}
	c.image.Publish(c.rootAt)
	return c.image.Live()
}

// setPod reports false where the entry would be wrong or has no room.
func (c *Compiler) setPod(identity uint32, pod table.Pod) bool {
	if c.generation.overBudget() {
		return false
	}
	c.root.Identities.Set(table.NumberKey(identity), uint32(c.image.AddPod(pod)))
	return c.image.Live()
}

func (c *Compiler) hasDevice(device int) bool {
	for _, l := range c.locals {
		if l.Device == device {
			return true
		}
	}
	return false
}

func (c *Compiler) setDevice(l *local) {
	if l.Device == 0 || l.deviceIn == c.root.Devices {
		return
	}
	device := table.Device{Identity: l.number, MAC: l.MAC, Bridged: l.Bridged, Forwards: l.Forwards, Addresses: l.keys()}
	c.root.Devices.Set(table.NumberKey(uint32(l.Device)), uint32(c.image.AddDevice(device)))
	l.deviceIn = c.root.Devices
}

// setAddress prefers a local attachment to the controller's word, and both to
// an alias.
func (c *Compiler) setAddress(address table.Key) {
	var identity uint32
	if owner := c.owner(address); owner != nil {
		identity = owner.identity.number
	}
	for _, l := range c.localsAt[address] {
		if identity == 0 || slices.Contains(l.Addresses, address.Addr()) {
			identity = l.number
		}
	}
	c.root.Addresses.Set(address, identity)
}

// vacate takes a local pod off its addresses and its device.
func (c *Compiler) vacate(l *local) {
	for _, address := range l.keys() {
		c.movedLocally[address] = struct{}{}
		if c.localsAt[address] = slices.DeleteFunc(c.localsAt[address], func(o *local) bool { return o == l }); len(c.localsAt[address]) == 0 {
			delete(c.localsAt, address)
		}
	}
	if l.Device != 0 {
		c.removedDevices, l.deviceIn = append(c.removedDevices, l.Device), nil
	}
}

// addGeneration compiles the chosen policies' local rules into the image, for
// publish. It reports false if they are over budget.
func (c *Compiler) addGeneration(audit bool, chosen func(*policy) bool) bool {
	var profiles []*profile
	for _, l := range c.locals {
		profiles = append(profiles, l.profiles(audit)...)
	}
	g := newGeneration(c.image, profiles, chosen, c.options.Budget)
	g.audit = audit
	if c.generation = g; !g.chargeTolls(g.tolled, len(c.namespaces)+len(c.locals)) {
		return false
	}
	c.root.AnyRow, c.root.Blocks = g.row(g.anyPeer, nil), g.blocks(g.byBlock, nil)

	type entry struct {
		identity uint32
		pod      table.Offset
	}
	var entries []entry
	pods := map[table.Pod]table.Offset{}
	add := func(identity uint32, pod table.Pod) {
		if pods[pod] == 0 {
			pods[pod] = c.image.AddPod(pod)
		}
		if at := pods[pod]; at != 0 {
			entries = append(entries, entry{identity, at})
		}
	}
	for _, l := range c.locals {
		add(l.number, g.asLocal(l, c.traitsOf(l)))
	}
	for n := range g.concerned(&c.peers) {
		matched := g.wholeNamespacePeers(n)
		if !g.chargeTolls(matched, len(n.identities)) {
			return false
		}
		for _, id := range n.identities {
			add(id.number, g.asPeer(id.traits, matched))
		}
	}
	c.root.Identities = c.image.AddHash(len(entries))
	for _, e := range entries {
		c.root.Identities.Set(table.NumberKey(e.identity), uint32(e.pod))
	}
	return !g.overBudget()
}

func (c *Compiler) publish() {
	c.root.Generation++
	c.recent[c.root.Generation%recentGenerations] = c.generation.rules
	c.rootAt = c.image.AddRoot(c.root)
	c.image.Publish(c.rootAt)
}

// rebuild writes a new image, which sheds all that the old one has outlived.
func (c *Compiler) rebuild() error {
	c.lastIdentity = 0
	for _, l := range c.locals {
		l.number = c.nextIdentity()
	}
	for _, n := range c.namespaces {
		for _, id := range n.identities {
			id.number = c.nextIdentity()
		}
	}
	addresses := len(c.claims) + len(c.localsAt)
	if err := c.fit(table.HashWords(addresses) + minSpareWords); err != nil {
		return err
	}
	ruleWords := c.image.Len()
	c.root.Addresses, c.root.Devices = c.image.AddHash(addresses), c.image.AddHash(2*len(c.locals))
	for _, l := range c.locals {
		c.setDevice(l)
	}
	for address := range c.claims {
		c.setAddress(address)
	}
	for address := range c.localsAt {
		c.setAddress(address)
	}
	c.publish()

	// With spare room in proportion, rebuilds cost a constant for each word
	// written between them.
	words := c.image.Len() + max(2*ruleWords, c.image.Len()/4, minSpareWords)
	if words > table.MaxWords || !c.image.Complete() {
		return fmt.Errorf("%d addresses do not fit the tables", addresses)
	}
	if err := c.memory.Replace(words, c.image.MoveTo); err != nil {
		c.image.Detach()
		return err
	}
	return nil
}
