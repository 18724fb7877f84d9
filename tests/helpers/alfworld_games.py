"""Sample games in small rooms, which load fastest."""

from importlib.util import find_spec

import pytest

needs_engine = pytest.mark.skipif(not find_spec("alfworld"), reason="needs the extra: pip install -e '.[alfworld]'")
LAMP = "valid_unseen/look_at_obj_in_light-AlarmClock-None-DeskLamp-308"
MUG = "valid_unseen/pick_and_place_simple-Mug-None-Desk-308"
SEEN = "valid_seen/pick_and_place_simple-Book-None-SideTable-329"


def game_path(real_data, name):
    (path,) = (real_data / "alfworld/json_2.1.1" / name).glob("*/game.tw-pddl")
    return path
