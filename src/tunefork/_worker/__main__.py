"""The entry point of every new interpreter. It stays empty: the user's classes are put in this namespace."""

import tunefork._worker.entry

if __name__ == "__main__":
    tunefork._worker.entry.enter()
