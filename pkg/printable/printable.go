// Package printable keeps text from files and logs from steering a terminal.
package printable

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Text returns text as it is, or quoted if it holds a character that does not print.
func Text(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return r == utf8.RuneError || !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

// Name returns NAMESPACE/NAME, or the name of an object that has no namespace.
func Name(namespace, name string) string {
	if namespace == "" {
		return Text(name)
	}
	return Text(namespace) + "/" + Text(name)
}

// Some joins the first few items, and counts the rest.
func Some(items []string, few int) string {
	if len(items) <= few+1 {
		return strings.Join(items, ", ")
	}
	return strings.Join(items[:few], ", ") + " and " + strconv.Itoa(len(items)-few) + " more"
}

// Count returns a number with the right form of its noun.
func Count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return strconv.Itoa(n) + " " + many
}
