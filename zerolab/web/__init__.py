"""`zerolab web`: the lab as a page on loopback, with the caller's own rights."""
