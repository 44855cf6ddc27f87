step = 0


def reset_step():
    global step
    step = 0


def advance_ramp(start_step=12, ramp_steps=12):
    global step
    step += 1
    return min(1.0, max(0.0, (step - start_step) / ramp_steps))
