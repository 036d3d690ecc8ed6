# The scenarios of what planbus does not offer. One that passes, or any other that fails, fails the suite.
server:
  - logging-set-level
  - tools-call-with-logging
  - tools-call-sampling
  - completion-complete
  - resources-list
  - resources-read-text
  - resources-read-binary
  - resources-templates-read
  - resources-subscribe
  - resources-unsubscribe
  - prompts-list
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-embedded-resource
  - prompts-get-with-image
