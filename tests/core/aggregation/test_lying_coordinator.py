"""A mock coordinator tells real sites different things. It must end up with no shares that it could use."""

import itertools

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from support.federation import AUTHORITY, SERVER, Federation, identity
from support.jobs import MASKED, blob_sites, make_job
from tabir_core.aggregation.masked import keys, shamir
from tabir_core.agreement import Broadcast
from tabir_core.network.authority import Authority
from tabir_core.network.message import Message
from tabir_core.tensors import Tensors, pack
from tabir_protos import federation_pb2 as wire
from tabir_protos.masking_pb2 import Advert, Adverts, OpenShares, SealedShares, Signatures, Survivors

SITES = [f"site-{index}" for index in range(7)]
QUORUM = 5


class Mock:
    """Each method sends one phase, and returns the answers of the sites that did not decline."""

    def __init__(self, folder):
        job = make_job(folder, federation={"sites": 7}, aggregation=MASKED)
        self.federation = Federation(job, blob_sites(*[5] * 7), folder)
        self.model = pack(self.federation.committed())

    def send(self, site, envelope, tensors=None):
        answer = self.federation.sites[site].answer(Message(envelope, tensors or {}))
        return None if answer.envelope.reply.declined else answer

    def opening(self, **changes):
        return wire.Open(**{"run": "r", "round": 1, "attempt": "a", "cohort": SITES, "cohort_weight": 35} | changes)

    def advertise(self, sites=SITES, model=None, **changes):
        answers = {
            site: self.send(site, wire.Envelope(open=self.opening(**changes)), model or self.model) for site in sites
        }
        return {site: Advert.FromString(answer.envelope.body) for site, answer in answers.items() if answer}

    def step(self, phase, bodies, attempt="a"):
        step = wire.Step(attempt=attempt, phase=phase)
        answers = {
            s: self.send(s, wire.Envelope(step=step, body=body.SerializeToString())) for s, body in bodies.items()
        }
        return {site: answer.envelope.body for site, answer in answers.items() if answer}

    def share(self, adverts, sites=SITES, attempt="a"):
        answers = self.step(1, dict.fromkeys(sites, Adverts(by_site=adverts)), attempt)
        return {site: SealedShares.FromString(body).by_site for site, body in answers.items()}

    def mask(self, sealed, sites=SITES):
        post = {site: {sender: boxes[site] for sender, boxes in sealed.items() if site in boxes} for site in sites}
        return self.step(2, {site: SealedShares(by_site=boxes) for site, boxes in post.items()})

    def sign(self, survivors, sites):
        return self.step(3, dict.fromkeys(sites, Survivors(sites=survivors)))

    def unmask(self, signatures, sites=SITES):
        answers = self.step(4, dict.fromkeys(sites, Signatures(by_site=signatures)))
        return {site: OpenShares.FromString(body).by_site for site, body in answers.items()}

    def until_masked(self):
        adverts = self.advertise()
        assert len(self.mask(self.share(adverts))) == len(SITES)
        return adverts

    def forged_advert(self, name, signer):
        key = X25519PrivateKey.generate().public_key().public_bytes_raw()
        advert = Advert(certificates=signer.chain_der, channel_key=key, mask_key=key)
        attempt = self.federation.training.agreement.attempt(self.opening(), Broadcast(self.model), SERVER)
        advert.signature = signer.sign(keys.advert_statement(attempt.binding(), name, advert))
        return advert


@pytest.fixture
def mock(tmp_path):
    return Mock(tmp_path)


def test_an_honest_mock_gets_the_mask_key_of_the_dropped_site_and_of_no_other(mock):
    adverts, survivors = mock.until_masked(), SITES[1:]
    opened = mock.unmask(mock.sign(survivors, survivors), survivors)

    assert sorted(opened) == survivors
    for site in SITES:
        secret = shamir.combine({SITES.index(holder) + 1: opened[holder][site] for holder in survivors})
        public = X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()
        assert (public == adverts[site].mask_key) == (site not in survivors)


@pytest.mark.parametrize("told_alive", range(1, 7))
def test_two_survivor_lists_never_both_open_shares(mock, told_alive):
    """To unmask site-0 takes shares from sites that think it alive, and from sites that think it dropped."""
    mock.until_masked()
    alive, dropped = SITES[:told_alive], SITES[told_alive:]
    opened = mock.unmask(mock.sign(SITES, alive) | mock.sign(SITES[1:], dropped))

    assert sorted(opened) == (alive if len(alive) >= QUORUM else dropped if len(dropped) >= QUORUM else [])


def test_a_colluder_that_signs_both_lists_is_not_enough(mock):
    adverts = mock.until_masked()
    agreement = mock.federation.training.agreement
    session = keys.session_of(agreement.attempt(mock.opening(), Broadcast(mock.model), SERVER).binding(), adverts)
    opened = []
    for survivors, honest in ((SITES, SITES[:4]), (SITES[1:], SITES[4:6])):
        colluder = {"site-6": identity("site-6").sign(keys.survivors_statement(session, survivors))}
        opened.append(len(mock.unmask(mock.sign(survivors, honest) | colluder, honest)))

    assert opened == [4, 0]


def test_a_site_signs_one_list_and_opens_shares_once(mock):
    mock.until_masked()
    signatures = mock.sign(SITES, SITES)
    assert mock.sign(SITES[1:], SITES) == {}
    assert len(mock.unmask(signatures)) == 7
    assert (
        mock.unmask(signatures) == mock.sign(SITES[1:], SITES) == mock.step(5, dict.fromkeys(SITES, Survivors())) == {}
    )


@pytest.mark.parametrize("survivors", [SITES[:4], SITES[:4] * 2, SITES[1:], [*SITES, "stranger"]])
def test_a_list_that_is_short_padded_or_without_the_site_is_not_signed(mock, survivors):
    mock.until_masked()
    assert mock.sign(survivors, ["site-0"]) == {}


def test_a_list_with_a_site_that_was_not_masked_with_is_not_signed(mock):
    sealed = mock.share(mock.advertise())
    del sealed["site-6"]["site-0"]
    mock.mask(sealed)
    assert sorted(mock.sign(SITES, SITES)) == SITES[1:]


def test_signatures_from_sites_off_the_list_or_under_other_names_do_not_count(mock):
    mock.until_masked()
    signatures = mock.sign(SITES[:5], SITES[:4])
    assert mock.unmask(signatures | dict.fromkeys(SITES[4:], signatures["site-0"]), SITES[:4]) == {}


@pytest.mark.parametrize("lie", ["model", "cohort", "cohort_weight", "round", "run", "attempt"])
def test_a_site_that_was_shown_something_else_shares_nothing_and_is_not_masked_with(mock, lie):
    other = {
        "model": mock.model * 1.0001,
        "cohort": SITES[:6],
        "cohort_weight": 36,
        "round": 2,
        "run": "s",
        "attempt": "b",
    }
    adverts = mock.advertise(SITES[1:]) | mock.advertise(["site-0"], **{lie: other[lie]})

    assert len(adverts) == 7
    assert mock.share(adverts, ["site-0"], "b" if lie == "attempt" else "a") == {}
    assert mock.share(adverts, SITES[1:]) == {}


def test_sites_split_between_two_models_reach_no_quorum(mock):
    for sites, model in ((SITES[:4], mock.model), (SITES[4:], Tensors(mock.model) * 2)):
        assert mock.share(mock.advertise(sites, model), sites) == {}


def test_sites_shown_different_adverts_cannot_open_each_others_shares(mock):
    adverts = mock.advertise()
    fewer = {site: adverts[site] for site in SITES[:6]}
    sealed = mock.share(fewer, SITES[:3]) | mock.share(adverts, SITES[3:])

    assert len(sealed) == 7
    assert mock.mask(sealed, SITES[:6]) == {}


def test_signatures_from_a_repeat_of_the_attempt_are_worthless(mock):
    mock.until_masked()
    stale = mock.sign(SITES, SITES)
    mock.until_masked()
    mock.sign(SITES, SITES)
    assert mock.unmask(stale) == {}


@pytest.mark.parametrize("cohort", [SITES[:4], SITES[1:], [*SITES, "eighth"], [*SITES[:5], "site-1"]])
def test_a_cohort_that_the_job_does_not_allow_is_declined(mock, cohort):
    assert mock.advertise(["site-0"], cohort=cohort) == {}


def test_too_few_adverts_or_shares_are_declined(mock):
    adverts = mock.advertise()
    assert mock.share({site: adverts[site] for site in SITES[:4]}, ["site-0"]) == {}
    sealed = mock.share(adverts, SITES[1:5])
    assert len(sealed) == 4
    assert mock.mask(sealed, SITES[1:5]) == {}


FORGERS = {
    "the site itself": lambda: identity("site-6"),
    "another authority": lambda: Authority.create().site("site-6"),
    "another site": lambda: identity("site-5"),
    "the coordinator": lambda: SERVER,
    "an expired certificate": lambda: AUTHORITY.site("site-6", days=-0.01),
}


@pytest.mark.parametrize("forger", FORGERS)
def test_keys_are_taken_only_from_the_site_that_the_authority_named(mock, forger):
    adverts = mock.advertise() | {"site-6": mock.forged_advert("site-6", FORGERS[forger]())}
    assert len(mock.share(adverts, SITES[:6])) == (6 if forger == "the site itself" else 0)


def test_a_swapped_key_or_a_reflected_share_is_noticed(mock):
    adverts = mock.advertise()
    adverts["site-1"].mask_key = adverts["site-2"].mask_key
    assert mock.share(adverts) == {}

    sealed = mock.share(mock.advertise())
    for a, b in itertools.combinations(SITES, 2):
        sealed[a][b], sealed[b][a] = sealed[b][a], sealed[a][b]
    assert mock.mask(sealed) == {}


def test_a_broadcast_that_is_not_finite_or_not_the_jobs_is_declined(mock):
    assert mock.advertise(model=mock.model * float("nan")) == {}
    assert mock.advertise(model=mock.model.map(lambda tensor: tensor[:1])) == {}
