"""The scan template: a cumulative sum, product or extreme along one axis, with the work around it."""
