"""Objects that plain pickle breaks or changes reach workers, and come back, whole."""

import collections
import pickle

import numpy as np
import pytest
import toy

from tango_safeloader import SafeDataLoader, check, portable


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Slotted:
    __slots__ = ("inner", "unset")

    def __init__(self, inner):
        object.__setattr__(self, "inner", inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)


class Disguised(Forwarding):
    @property
    def __class__(self):
        return type(self.inner)


class Trimmed(Forwarding):
    def __getstate__(self):
        return {"inner": self.inner}


class Intercepting:
    def __init__(self, inner):
        self.inner = inner

    def __getattribute__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)


class Options(dict):
    __getattr__ = dict.__getitem__

    def __init__(self, inner):
        super().__init__(size=inner.size)
        vars(self)["note"] = "kept"


class Ordered(collections.OrderedDict):
    def __init__(self, inner=None):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Inner:
    """Its hooks must not be taken for the wrapper's."""

    def __init__(self, size):
        self.size = size

    def __getstate__(self):
        return [self.size]

    def __setstate__(self, state):
        (self.size,) = state


WRAPPERS = [Forwarding, Slotted, Disguised, Trimmed, Intercepting, Options, Ordered]


def there_and_back(function, length=1):
    return list(SafeDataLoader(toy.Calls(function, length), None, num_workers=1, collate_fn=list))


@pytest.mark.parametrize("cls", WRAPPERS)
def test_a_wrapper_that_forwards_attributes(cls):
    held = [Forwarding(cls(Inner(5))), cls(Inner(6))]
    assert check(held).ok
    (returned,) = there_and_back(lambda _: held)
    for outer, alone in (returned, pickle.loads(pickle.dumps(portable(held)))):
        assert (type(outer.inner), type(alone), outer.size, alone.size) == (cls, cls, 5, 6)


def test_a_wrapper_in_a_cycle():
    wrapper = Forwarding(Inner(1))
    wrapper.owner = [wrapper]
    ((copy,),) = there_and_back(lambda _: [wrapper])
    assert copy.owner[0] is copy


def test_molecules_keep_their_properties_and_coordinates():
    chem = pytest.importorskip("rdkit.Chem")
    from rdkit.Chem import rdChemReactions

    molecule = chem.MolFromSmiles("CCO")
    molecule.SetProp("_Name", "ethanol")
    molecule.GetAtomWithIdx(2).SetDoubleProp("charge", -0.4)
    molecule.AddConformer(chem.Conformer(3))
    molecule.GetConformer().SetAtomPosition(0, (0.1, 0, 0))
    molecule.note = "a Python attribute"
    reaction = rdChemReactions.ReactionFromSmarts("[C:1]O>>[C:1]N")
    reaction.SetProp("name", "amination")
    held = [molecule, chem.RWMol(molecule), reaction]
    assert check(held).ok
    ((*copies, reaction_copy),) = there_and_back(lambda _: held)
    assert list(map(type, copies)) == [chem.Mol, chem.RWMol]
    for copy in copies:
        assert copy.GetProp("_Name") == "ethanol"
        assert copy.GetAtomWithIdx(2).GetDoubleProp("charge") == -0.4
        assert copy.GetConformer().GetAtomPosition(0).x == 0.1
    assert (copies[0].note, reaction_copy.GetProp("name")) == ("a Python attribute", "amination")
    assert not pickle.loads(pickle.dumps(molecule)).HasProp("_Name"), "RDKit's default changed"


class Signal(np.ndarray):
    pass


class Vocabulary(collections.defaultdict):
    pass


def test_subclasses_of_containers_keep_their_attributes():
    held = [np.arange(3).view(Signal), Vocabulary(int, a=1), collections.Counter("aab")]
    for container in held:
        container.rate = 16_000
    (copies,) = there_and_back(lambda _: held)
    assert [(type(copy), copy.rate) for copy in copies] == [(type(c), 16_000) for c in held]
    assert [copies[0].tolist(), *copies[1:]] == [[0, 1, 2], {"a": 1}, {"a": 2, "b": 1}]
