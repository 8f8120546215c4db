package main

import (
	"bytes"
	"fmt"
	"html"
	"slices"
)

const (
	chartWidth  = 900
	chartHeader = 64
	pairHeight  = 44
	barHeight   = 14
	barsLeft    = 340
	longestBar  = 250
	picketBlue  = "#1565c0"
	otherGrey   = "#aab2bb"
)

// chart draws a pair of bars for each charted figure, each pair to its own scale.
func chart(figures []figure) []byte {
	figures = slices.DeleteFunc(slices.Clone(figures), func(f figure) bool { return !f.Charted || f.Value <= 0 || f.Other <= 0 })
	var svg bytes.Buffer
	text := func(x, y float64, attributes, content string) {
		fmt.Fprintf(&svg, `<text x="%.0f" y="%.0f" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(content))
	}
	height := chartHeader + len(figures)*pairHeight + 8
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">`+"\n", chartWidth, height)
	fmt.Fprintln(&svg, `<rect width="100%" height="100%" fill="#fff"/>`)
	text(16, 28, `font-size="17" font-weight="bold"`, "Picket beside other engines")
	text(16, 48, `fill="#59636e"`, "Shorter is better. Each pair is from one run, and has its own linear scale.")
	for i, f := range figures {
		top := float64(chartHeader + i*pairHeight)
		fmt.Fprintf(&svg, `<path d="M16 %.0fH%d" stroke="#e4e7eb"/>`+"\n", top, chartWidth-16)
		text(16, top+27, "", f.Name)
		bar := func(y, value float64, colour, label string) {
			length := max(1, longestBar*value/max(f.Value, f.Other))
			fmt.Fprintf(&svg, `<rect x="%d" y="%.0f" width="%.1f" height="%d" fill="%s"/>`+"\n", barsLeft, y, length, barHeight, colour)
			text(barsLeft+length+6, y+11, `font-size="12"`, round(value)+" "+f.Unit+", "+label)
		}
		bar(top+7, f.Value, picketBlue, "Picket")
		bar(top+9+barHeight, f.Other, otherGrey, f.Baseline)
		text(chartWidth-16, top+27, `text-anchor="end" font-size="15" font-weight="bold" fill="`+picketBlue+`"`, round(f.Other/f.Value)+"×")
	}
	fmt.Fprintln(&svg, "</svg>")
	return svg.Bytes()
}
