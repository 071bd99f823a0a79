"""The checks behind `bitpress check`. Each yields findings, and passes over what it cannot judge."""
