# A small model needs to be told how a file's text gets into an argument.
instructions: >-
  The git tools cannot read files. To use a file's text, first call fs_read_text_file, and then write
  exactly "${fs_read_text_file.content}" as the argument.
