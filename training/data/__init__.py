"""From files and hub data sets to tokenised rows, and the rows of each step."""
