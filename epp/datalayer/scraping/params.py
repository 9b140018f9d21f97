"""The parameters that every source read over HTTP has."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from epp.api.plugin import Params

Scheme = Literal["http", "https"]
UrlPath = Annotated[str, AfterValidator(lambda path: "/" + path.removeprefix("/"))]


class HttpParams(Params):
    scheme: Scheme = "http"
    port: int = Field(default=0, ge=0, le=65535)
    """0 is the endpoint's own port."""
    insecure_skip_verify: bool = True
    """With https, accept any certificate. Giving `caCertPath` turns this off, unless it is set too."""
    ca_cert_path: str = ""
    client_cert_path: str = ""
    client_key_path: str = ""
    token_file: str = ""
    """A file with a bearer token, or TorchServe's key_file.json. `{pod}` stands for the pod's name."""

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.client_key_path and not self.client_cert_path:
            raise ValueError("clientKeyPath needs clientCertPath")
        return self

    @property
    def verifies(self) -> bool:
        if self.ca_cert_path and "insecure_skip_verify" not in self.model_fields_set:
            return True
        return not self.insecure_skip_verify
