# @package _global_
solver: ista
