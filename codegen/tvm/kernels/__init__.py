"""CPU kernels. Each reduces in a fixed order, so a row's bits never depend on its neighbours."""
