def reason(d, problems):
    return None
