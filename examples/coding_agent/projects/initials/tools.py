def initials(name):
    return "".join(word[1] for word in name.split())
