"""The published methods with which DDOME, TAKFL, LSS and pFedMoE are compared."""
