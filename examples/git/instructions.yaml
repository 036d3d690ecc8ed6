# A small model needs to be told, and shown, how a file's text gets into an argument.
instructions: The git tools cannot read files. To use a file's text, first read it with fs.read_text_file.
examples:
  - goal: Read the file drafts/branch.txt. Then, in the repository blog, create a branch with that text as its name.
    plan:
      steps:
        - {id: read, why: read the file, tool: fs.read_text_file, args: {path: drafts/branch.txt}}
        - id: branch
          why: create the branch
          tool: git.git_create_branch
          args: {repo_path: blog, branch_name: "${read.content}"}
      answer: ${branch}
