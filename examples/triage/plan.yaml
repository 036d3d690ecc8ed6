goal: Find the complaints about billing, and see that the desk deals with them
steps:
  - {id: batch, tool: fetch_new, args: {inbox: "${input.inbox}", out: "${input.out}"}}
  - id: verdict
    for_each: ${batch.letters}
    prompt: |
      ${item.text}
      Quote the sentence that says what the customer wants or complains of. Is this a complaint about billing: a wrong charge, invoice or refund?
    expect:
      type: object
      properties: {quote: {type: string}, billing: {type: boolean}}
      required: [quote, billing]
    optional: true
  - id: ticket
    tool: open_ticket
    for_each: ${batch.letters}
    args: {out: "${input.out}", letter: "${item}"}
    when: {"${verdict[item].billing}": {const: true}}
  - id: report
    tool: write_report
    args: {out: "${input.out}", batch: "${batch}", verdicts: "${verdict}"}
    after: [ticket]
  - id: closed
    wait: {fact: "desk/${batch.id}", until: {properties: {status: {const: closed}}, required: [status]}, timeout: 259200}
    when: {"${ticket}": {minItems: 1}}
    after: [report]
    optional: true
  - id: reminder
    tool: remind
    args: {out: "${input.out}", batch: "${batch.id}", tickets: "${ticket}"}
    when: {"${ticket}": {minItems: 1}, "${closed}": {type: "null"}}
answer: {report: "${report}", tickets: "${ticket}", closed: "${closed}", reminder: "${reminder}"}
