"""The torch implementation of each `Operation`. Importing a module registers it on `compute`."""

from text_gen.backends.torch.operations import convolution as convolution
from text_gen.backends.torch.operations import group_norm as group_norm
from text_gen.backends.torch.operations import latent as latent
from text_gen.backends.torch.operations import moe as moe
from text_gen.backends.torch.operations import scaling as scaling
from text_gen.backends.torch.operations import scan as scan
