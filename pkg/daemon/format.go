package daemon

import "errors"

// Format is the kind of object through which a controller and its agents talk.
// It is a flag's value.
type Format string

// The formats.
const (
	FormatPicket Format = "picket"
	FormatAWS    Format = "aws"
)

// Set implements pflag.Value.
func (f *Format) Set(text string) error {
	if *f = Format(text); *f != FormatPicket && *f != FormatAWS {
		return errors.New("it must be picket or aws")
	}
	return nil
}

func (f *Format) String() string { return string(*f) }

// Type implements pflag.Value.
func (*Format) Type() string { return "picket|aws" }
