"""The parts of a mixture of experts: the experts, the gate and the common expert."""
