module meitner/environment

go 1.18
