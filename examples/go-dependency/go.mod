module example.com/go-dependency

go 1.18

require github.com/dustin/go-humanize v1.0.1
