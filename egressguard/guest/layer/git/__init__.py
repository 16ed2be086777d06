"""The jail's private copy of a git folder, and the little that may leave it.

1. `private` makes the copy, and keeps it in step with the real folder.
2. `names` and `config` list the files and the settings that may leave. All else stays.
3. `objects`, `refs`, `tables` (with `table_format`) and `index` check and carry each kind.
   `command` runs git for them.
4. `pending` tells what has not left yet.
"""
