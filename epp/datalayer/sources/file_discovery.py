"""Discovery from a file, chosen in the config."""

from pydantic import Field

import epp


class FileDiscovery(epp.Plugin):
    """Takes the endpoints from a file, with no Kubernetes, as `--endpoints-file` does."""

    type_name = "file-discovery"
    resolves_names = True

    class Params(epp.Params):
        path: str = Field(min_length=1)
        """A YAML or JSON file with a list of `endpoints`."""
        watch_file: bool = True
        """Whether to read it again when it changes."""

    params: Params


class ClusterFileDiscovery(FileDiscovery):
    """Takes other clusters' gateways from a file. A host name is not resolved: the proxy and TLS get it as it is."""

    type_name = "multicluster-file-discovery"
    resolves_names = False
