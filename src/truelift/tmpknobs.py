KN = {}


def K(name, default):
    return KN.get(name, default)
