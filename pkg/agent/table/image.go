// Package table writes the image that the BPF programs read: one array of
// 64-bit words, which the kernel shares with the agent.
//
// An image only grows. Nothing is overwritten except single words, atomically,
// so a packet never sees half of a change or memory that was reused. When an
// image is full, a new one takes its place.
//
//	word 0     epoch<<28 | offset of the Root
//	Root       the hash tables, and the rows that depend on no pod
//	Hash       address → identity; interface → Device; identity → Pod
//	row        steps: profile → port table
//	port table steps: Service → first Admin match<<32 | first lower match
//	blocks     steps: an address's high half → steps: its low half → row
//	steps      shift<<32 | count; a start and a value for each; a guide if they are many
package table

import "sync/atomic"

// Offset is the index of a word. Zero stands for nothing.
type Offset uint32

const rootBits = 28

// MaxWords is the size beyond which offsets do not fit the header.
const MaxWords = 1 << rootBits

// Image is an image being written. It starts on the heap, and MoveTo puts it
// where the programs see it.
type Image struct {
	words []uint64
	epoch uint64
	// shared is false until MoveTo, and again once the image outgrows that
	// memory. Writing then goes on in a private copy, so no write can fail.
	shared bool
	// crowded means that a hash table refused a key.
	crowded bool
}

// NewImage returns an empty image to succeed a previous one, which may be nil.
// Epochs continue, so that no cached verdict outlives the change.
func NewImage(previous *Image, expectedWords int) *Image {
	image := &Image{words: make([]uint64, 1, 1+expectedWords)}
	if previous != nil {
		image.epoch = previous.epoch
	}
	return image
}

// Len returns the number of words in use.
func (im *Image) Len() int { return len(im.words) }

// Cap returns the number of words that fit.
func (im *Image) Cap() int { return cap(im.words) }

// Complete reports whether the image holds everything that was written to it.
func (im *Image) Complete() bool { return !im.crowded }

// Live reports whether the programs see everything that was written.
func (im *Image) Live() bool { return im.shared && !im.crowded }

// MoveTo copies the image into zeroed memory, and continues it there.
func (im *Image) MoveTo(memory []uint64) {
	im.words, im.shared = append(memory[:0], im.words...), true
}

// Detach makes an image let go of memory that the programs never got.
func (im *Image) Detach() { im.words, im.shared = nil, false }

// reserve adds n zero words. Spare capacity is never written, so it is zero.
func (im *Image) reserve(n int) (Offset, []uint64) {
	at := len(im.words)
	if at+n > cap(im.words) {
		im.words, im.shared = append(make([]uint64, 0, 2*at+n), im.words...), false
	}
	im.words = im.words[:at+n]
	return Offset(at), im.words[at:]
}

func (im *Image) add(words ...uint64) Offset {
	at, space := im.reserve(len(words))
	copy(space, words)
	return at
}

// Publish switches the programs to a root, which may be the current one, and
// voids their cached verdicts. It comes last in every change.
func (im *Image) Publish(root Offset) {
	im.epoch++
	atomic.StoreUint64(&im.words[0], im.epoch<<rootBits|uint64(root))
}
