"""An untrusted client, through Envoy."""

OBJECTIVES = """
apiVersion: llm-d.ai/v1alpha2
kind: InferenceObjective
metadata: {name: urgent}
spec: {priority: 9, poolRef: {name: pool}}
"""


async def test_only_the_gateways_headers_steer_and_the_clients_reach_no_server(stack, tmp_path):
    (tmp_path / "objectives.yaml").write_text(OBJECTIVES)
    flags = ("--trust-client-headers=false", "--gateway-headers=tenant=x-client-id,objective=x-plan")
    picker, client = await stack.gateway(
        await stack.backends(1), f"--objectives-file={tmp_path}/objectives.yaml", *flags
    )
    forged = {
        "x-llm-d-inference-objective": "urgent",
        "x-llm-d-inference-fairness-id": "someone-else",
        "x-gateway-model-name-rewrite": "costly",
        "prefer": "if-available",
    }
    seen = (await client.post("/v1/completions", json={"model": "m", "prompt": "a"}, headers=forged)).json()
    assert seen["model"] == "m" and not forged.keys() & seen["headers"].keys()
    assert picker.metric("llm_d_epp_request_total", fairness_id="default-flow", priority="0") == 1

    vouched = forged | {"x-client-id": "acme", "x-plan": "urgent"}
    await client.post("/v1/completions", json={"model": "m", "prompt": "a"}, headers=vouched)
    assert picker.metric("llm_d_epp_request_total", fairness_id="acme", priority="9") == 1
