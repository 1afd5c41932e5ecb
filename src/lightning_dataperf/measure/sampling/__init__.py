"""The stack sampler, which finds the lines that loading spends its time on. Start-up's part imports no torch."""
