"""A worker's HTTP process: routes, chat templates, tokenizing and detokenizing. The model runs in the engine process.

A generation request takes these forms, and `routes/endpoint.py` leads it through them:

    request body     input/bodies.py           parsed by the route's handler in routes/
    GenerateInput    input/generate_input.py   one for each prompt, the same for all routes
    EngineRequest    input/processor.py        tokenized and validated, and sent by engine_client.py
    engine outputs   output/collector.py       one for each token
    Choice           output/choice.py          detokenized, cut at stop strings, parsed into reasoning and tool calls
    response         routes/response.py        formatted by the route's handler, and streamed or sent whole

`server.py` starts and stops the process, `app.py` lists its routes, and `middleware.py` guards them. `failover/` lets a
response go on at another worker, and `admin/` has the routes that generate nothing. `acceptance.py` counts accepted
draft tokens.
"""
