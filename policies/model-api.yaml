# A model API whose key stays outside the sandbox.
# Start the guard with MODEL_API_KEY set. Give the sandbox the CA, and any placeholder as its key.
version: 1

allow:
  - host: llm.example.com
    ports: [443]
    # The key is used for this call alone, not for the API's file store or key management.
    methods: [POST]
    paths: [/v1/messages]
    credential:
      header: x-api-key             # leave this out for `Authorization: Bearer`
      from_env: MODEL_API_KEY       # or from_file, which is read anew for each request
      # Otherwise the agent could log in as someone else, and send its data to that account.
      strip: [authorization, cookie]
    # Every call sends the conversation again, so leave room.
    upload_limit: 500MB/hour

tests:
  allow:
    - POST https://llm.example.com/v1/messages
  deny:
    - POST https://llm.example.com/v1/files
    - GET https://llm.example.com/v1/keys
    - POST http://llm.example.com/v1/messages
