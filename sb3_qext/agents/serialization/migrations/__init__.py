"""Reads the files of earlier versions, of SB3 and of sb3-contrib. No other package contains their names or defaults."""
