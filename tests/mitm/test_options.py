from mitmproxy.options import Options

from egressguard.cli.serve import command
from egressguard.config.settings import declared
from egressguard.mitm import options


def test_the_options_of_the_compromised_ca_are_refused_even_if_on_by_default():
    host = Options()
    host.add_option("emudhra", bool, True, "")
    host.add_option("emudhra_old", bool, False, "")
    assert options.objections(host) == ["the option emudhra cannot be used with the guard"]


def test_every_flag_of_serve_that_applies_is_an_option():
    flags = {parameter.opts[0][2:].replace("-", "_") for parameter in command.params}
    only_for_serve = {"listen", "socket_mode", "workers", "quiet"}
    assert flags - only_for_serve == {name for name, _ in declared()}
