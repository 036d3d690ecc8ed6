instructions: |
  Find the logs first, then search all of them in one step with for_each.
  Answer a question in a sentence, from the counts and the cited lines, and name the files.
examples:
  - goal: List each log's hits for "disk full".
    input: {root: /var/log}
    plan:
      steps:
        - {id: logs, why: find the logs, tool: find_sources, args: {root: "${input.root}"}}
        - id: hits
          why: search each log
          tool: search
          args:
            path: ${item.path}
            query: {terms: [disk full], match: all}
            clock: ${item.clock}
            salvage: false
          for_each: ${logs.files}
      answer: ${hits}
