version: v2
lint:
  use: [STANDARD]
  except:
    - SERVICE_SUFFIX # The service's public name is feedline.v1.Feedline.
    - RPC_RESPONSE_STANDARD_NAME # These calls return a Dataset or a Snapshot without a wrapper message.
    - RPC_REQUEST_RESPONSE_UNIQUE
